"""Post-training int8 quantization of an fp32 ONNX model.

`quantizer` runs the steps in order: prune, observe, equalize, ranges and rounding, assemble.
`search` tries recipes until one meets the accuracy budget.
"""
