"""The `omnimask` command line, with one module for each command.

Commands import PyTorch and the rest of the package only when they run, so that `--help` is fast. Typer derives each
flag from a parameter's name, so those names are a public interface.
"""

import typer

from omnimask.cli import ask, bench, check, draw, evaluate, finetune, serve, speak, transcribe

app = typer.Typer(
    help="Text, speech and images from one masked-diffusion model. Each setting is also OMNIMASK_<NAME>.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("serve")(serve.serve_model)
app.command("transcribe")(transcribe.transcribe_files)
app.command("speak")(speak.synthesize_speech)
app.command("draw")(draw.generate_image)
app.command("ask")(ask.answer_question)
app.command("check")(check.check_model)
app.command("bench")(bench.benchmark_model)
app.command("finetune")(finetune.finetune_model)
app.command("eval")(evaluate.evaluate_model)
