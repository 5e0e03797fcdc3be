"""What to type next."""

from pipeline import formatting
from pipeline.bundle.store import Bundle
from pipeline.data.sources import DIGITS
from stages.cli.terminal import Terminal, short


def next_steps(terminal: Terminal, bundle: Bundle, *, has_loss: bool = False) -> None:
    path = formatting.command(short(bundle.path))
    data = "" if bundle.manifest.data else " --data FOLDER"
    export = (f"pipe export {path}{data}", "write ONNX files")
    bench = (f"pipe bench {path}{data}", "compare accuracy and speed")
    predict = (f"pipe predict IMAGE --bundle {path}", "label your images")
    tune = (f"pipe tune {path}{data}", "find the fastest setting here")
    tuned = (f"pipe bench {path}{data} --tuned", "score it beside the reference")
    pack = (f"pipe pack {path}", "write the files for production")
    after = {
        "run": [predict, pack],
        "bench": [predict, pack],
        "train": [export],
        "load": [bench, predict],
        "export": [tune, bench],
        "build": [bench],
        "tune": [tuned, predict],
    }
    steps = after.get(terminal.command, [predict])
    if bundle.manifest.architecture.is_autoencoder:
        steps = [
            (
                f"pipe train --arch patchvae --pretrained {path} --freeze all --data FOLDER",
                "put a classifier on its trunk",
            )
        ]
    if terminal.command in ("bench", "eval"):
        steps.insert(0, (f"pipe report {path}", "write this up as one HTML page"))
    if has_loss:
        steps.insert(0, (f"pipe explain {path}{data}", "find where the accuracy went"))
    if bundle.manifest.data == DIGITS and not bundle.manifest.architecture.is_autoencoder:
        steps += [
            ("pipe run --data my-photos", "train on your own data, with a folder for each class"),
            ("pipe run timm/resnet50.a1_in1k --data imagenet", "start from a published model"),
        ]
    terminal.say()
    terminal.say("Next:", "bold")
    for command, purpose in steps:
        terminal.say(f"  # {purpose}", "dim")
        terminal.say(f"  {command}")
