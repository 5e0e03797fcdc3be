"""Recognises the heading row of an image list or a label file, and finds columns by their headings."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.data.labels import fold

_NUMBER = r"(id|index|idx|number|num|no)"

# The columns of an image list. Every pattern is matched against a heading that `HeadingRules.words` gave.
IMAGE = r"((file|image|img|photo|picture|path) ?)+(names?|id|number|num|no)?|fname|(rel(ative)?|full) ?path"
IMAGE_ID = r"id( ?code)?|uu?id|name"
LABEL = rf"(class|labels?|category|target|synset|wnid|species|breed|y)( ?(name|{_NUMBER}))?"
ROW_NUMBER = r"|#|row( ?(id|number|num|no))?|index|idx|no|unnamed: 0"  # pandas leaves it empty
SPLIT = r"split|set|subset"
GROUPS = (  # the widest first, since a patient may have several lesions
    rf"(patient|subject|participant)( ?({_NUMBER}|name|code|uid))?",
    rf"(person|individual|animal|case) ?{_NUMBER}",
    rf"(study|lesion|slide|specimen|video) ?({_NUMBER}|uid)",
    rf"group( ?{_NUMBER})?",
)

# The columns of a label file. Of each pair of patterns, the first is preferred.
_CLASS = r"(class(es)?|labels?|categor(y|ies)|target)"
CLASS_NUMBER = (rf"{_CLASS} ?{_NUMBER}?", _NUMBER)
CLASS_NAME = (rf"({_CLASS}|display)? ?names?", _CLASS)


@dataclass(frozen=True)
class HeadingRules:
    """What counts as a heading in one kind of file."""

    known: tuple[str, ...]
    """The patterns that mark a row as a heading."""
    max_title_rows: int
    """How many rows may come before the content, the heading included."""
    strips_quotes: bool = False

    def words(self, cells: Iterable[str]) -> list[str]:
        """Return the cells in lower case, with spaces in place of '_' and '-'."""
        words = [fold(cell.replace("-", " ")) for cell in cells]
        return [word.strip('"') for word in words] if self.strips_quotes else words

    def count_known(self, cells: Iterable[str]) -> int:
        """Return how many of the cells are known column headings."""
        return sum(matches(word, *self.known) for word in self.words(cells))


# The two differ on purpose. Every row of an image list names an image, so a title cannot pass for content.
# In a label file any text may be a class name, so each further word or title row could swallow a real class.
IMAGE_LIST = HeadingRules(
    known=(IMAGE, IMAGE_ID, rf"(?!y$){LABEL}"),  # "y" alone may be a class
    max_title_rows=6,
)
LABEL_FILE = HeadingRules(
    known=(r"#.*|synsets?|wnid", *CLASS_NUMBER, *CLASS_NAME), max_title_rows=3, strips_quotes=True
)


def matches(word: str, *patterns: str) -> bool:
    return any(re.fullmatch(pattern, word) for pattern in patterns)


def find_columns(heading: list[str], among: Iterable[int], *patterns: str) -> list[int]:
    """Return the columns whose heading matches the first of `patterns` that matches any of them."""
    candidates = [column for column in among if column < len(heading)]
    for pattern in patterns:
        columns = [column for column in candidates if matches(heading[column], pattern)]
        if columns:
            return columns
    return []
