"""Class names and encodings, for the property tests of the list and label readers."""

from hypothesis import strategies as st

from pipeline.data.labels import fold

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
NAMES = st.lists(
    st.text("abcéß猫 ,;'\"-", min_size=2, max_size=8)
    .map(str.strip)
    .filter(lambda name: name[:1].isalpha() and name[-1:].isalpha()),
    min_size=2,
    max_size=6,
    unique_by=fold,
)
