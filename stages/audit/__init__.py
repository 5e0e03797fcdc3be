"""`pipe audit`: finds duplicates, data leakage and suspected wrong labels, with no trained model.

`stage` imports torch, so it is left for the caller to import when it runs.
"""
