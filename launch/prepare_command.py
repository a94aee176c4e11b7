"""`normstack prepare`."""

from collections import Counter
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from normstack.configs.errors import InputError, RunError
from normstack.configs.messages import say_aside

if TYPE_CHECKING:
    from normstack.data_pipeline.manifest import Manifest

DEFAULT_VOCAB_SIZE = 32_768


def prepare(
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT",
            help="Files, folders or globs of text, JSON Lines or Parquet. Text and JSON may be compressed.",
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder, or one to continue.")],
    vocab_size: Annotated[
        int | None,
        Option(
            min=300,
            max=2**20,
            metavar="N",
            show_default=str(DEFAULT_VOCAB_SIZE),
            help="Train a SentencePiece tokenizer with this many pieces.",
        ),
    ] = None,
    tokenizer: Annotated[
        Path | None,
        Option(metavar="FILE", help="Use this SentencePiece model or Hugging Face tokenizer.json."),
    ] = None,
    eos_token: Annotated[
        str | None, Option(metavar="TOKEN", help="The token that ends a document, for --tokenizer.")
    ] = None,
    field: Annotated[
        str, Option(metavar="NAME", help="The JSON field or Parquet column of the text.")
    ] = "text",
    held_out: Annotated[
        float, Option(metavar="SHARE", help="The share of documents kept for validation.")
    ] = 0.01,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Skip and count bad records instead of stopping.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", show_default="every core", help="Processes.")
    ] = None,
    parts: Annotated[
        int, Option(min=1, max=10_000, metavar="N", help="Share the files among this many commands.")
    ] = 1,
    part: Annotated[
        int | None, Option(min=0, metavar="I", help="Which of the --parts this command does, from 0.")
    ] = None,
) -> None:
    """Turn text into a tokenizer and token files. If it is stopped, the same command continues."""
    if tokenizer and vocab_size:
        raise InputError("Give --vocab-size to train a tokenizer or --tokenizer to use one, not both.")
    if eos_token and not tokenizer:
        raise InputError("--eos-token goes with --tokenizer. A trained tokenizer ends documents with </s>.")
    if not 0 <= held_out < 1:
        raise InputError(f"--held-out is a share from 0 up to 1, such as 0.01; {held_out} is not.")
    if (part is None and parts > 1) or (part or 0) >= parts:
        raise InputError(f"With --parts {parts}, give --part a number from 0 to {parts - 1}.")

    from rich.filesize import decimal

    from normstack.data_pipeline.inputs import find_inputs
    from normstack.data_pipeline.prepare import Options, prepare_folder
    from normstack.data_pipeline.workers import usable_cores

    out = out.expanduser()
    options = Options(
        tokenizer=tokenizer or vocab_size or DEFAULT_VOCAB_SIZE,
        eos_token=eos_token,
        field=field,
        held_out=held_out,
        skip_bad=skip_bad,
        workers=workers or usable_cores(),
        part=part or 0,
        parts=parts,
    )
    try:
        files = find_inputs(inputs, out)
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(f.kind for f in files).items())
        say_aside(f"Input files: {kinds}; {decimal(sum(file.size for file in files))} on disk.")
        manifest = prepare_folder(files, out, options)
    except OSError as error:
        raise InputError(f"{error.filename or out}: {error.strerror or error}.") from None
    except BrokenExecutor:
        raise RunError(
            "A worker died, perhaps for lack of memory. Continue with the same command and fewer --workers."
        ) from None
    except KeyboardInterrupt:
        say_aside("Stopped. The same command continues.")
        raise
    if manifest:
        _print_summary(manifest, out)
    else:
        print(f"Part {part} is done. The last of the {parts} parts to finish completes {out}.")


def _print_summary(manifest: "Manifest", out: Path) -> None:
    from normstack.data_pipeline.documents import describe_skips

    for name, split in manifest.splits.items():
        print(f"{name}: {split.documents:,} documents, {split.bytes:,} bytes, {split.tokens:,} tokens")
    if manifest.recipe.held_out and not manifest.splits["validation"].documents:
        print("No document fell in the held-out share, so there is no validation loss. Raise --held-out.")
    print(f"Vocabulary: {manifest.tokenizer.vocab_size:,} tokens.{describe_skips(manifest.skipped)}")
    print(f"To train on it, set data.sources={out}")
