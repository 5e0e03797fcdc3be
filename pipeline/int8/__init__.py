"""Post-training quantization of an fp32 ONNX model to int8, and by the same steps to fp8.

`quantizer` runs the steps in order: prune, observe, equalize, ranges and rounding, assemble.
`search` tries recipes until one meets the accuracy budget.
"""
