"""Post-training int8: from an fp32 ONNX file and some images to a file that keeps the accuracy budget.

prune -> observe -> equalise -> ranges, rounding -> assemble        quantiser runs these
search tries recipes, and keeps the first that the judge passes
"""
