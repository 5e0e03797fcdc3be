"""`pipe train`: trains a model, and leaves a bundle with the weights of its best epoch.

In reading order:

    stage               the entry point
    resume              finds the run that --resume means, and its stored options
    launch              starts the ranks
    session             what each rank runs: the epochs, with validation and checkpoints
    training_setup      chooses the splits, the task, the model (model_init), the settings (defaults)
                        and the feed (feeding)
    graph_backbone      the backbones that have no architecture to build: hf/, classes, captured, ONNX
    backbone_search     --pretrained auto, over backbone_list, decided in backbone_choice
    head_only           a run of no epochs, on a frozen backbone
    checkpoint_writer   writes the run into its bundle, with the lists of its images (split_records)
    progress            what the run prints

The step itself is in pipeline/training/loop.py, and the loss in pipeline/tasks/.
"""

from stages.train.options import TrainOptions
from stages.train.stage import train

__all__ = ["TrainOptions", "train"]
