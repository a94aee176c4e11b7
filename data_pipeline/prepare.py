"""From text files to a prepared folder: claim it, get a tokenizer, encode a part, publish."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from normstack.configs.messages import say_aside
from normstack.data_pipeline.documents import nothing_to_train_on
from normstack.data_pipeline.encoding import Encoder, Position, read_jobs
from normstack.data_pipeline.inputs import InputFile, paths_hash, running_stamps
from normstack.data_pipeline.manifest import Manifest, Recipe
from normstack.data_pipeline.part import Part
from normstack.data_pipeline.progress import progress_display
from normstack.data_pipeline.tokenizer import Tokenizer, load_tokenizer
from normstack.data_pipeline.tokenizer_training import ExcerptFinder, Sample, train_tokenizer
from normstack.data_pipeline.workers import ordered_map
from normstack.data_pipeline.workspace import Workspace

LOCK_NAME = ".normstack-lock"
# Less input than this is done sooner than a process starts.
MIN_BYTES_PER_WORKER = 2**18


@dataclass(frozen=True)
class Options:
    tokenizer: Path | int
    """A file, or the number of pieces to train."""
    eos_token: str | None = None
    field: str = "text"
    held_out: float = 0.01
    skip_bad: bool = False
    workers: int = 1
    part: int = 0
    parts: int = 1


def prepare_folder(
    files: Sequence[InputFile], out: Path, options: Options, report: Callable[[str], None] = say_aside
) -> Manifest | None:
    """Do what is left of one part. Gives the manifest once all parts are finished."""
    given = (
        None if isinstance(options.tokenizer, int) else load_tokenizer(options.tokenizer, options.eos_token)
    )
    if given and not given.is_lossless:
        report("Warning: this tokenizer changes text, so documents will not decode back exactly.")
    workspace = Workspace(out, files, _recipe(files, options, given))
    if manifest := workspace.finished():
        report(f"{out} is already prepared.")
        return manifest
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out / f"{LOCK_NAME}-{options.part}", report):
        manifest = _do_part(workspace, given, options, report)
    if manifest:  # Whoever still takes a lock now will only read.
        for lock in out.glob(f"{LOCK_NAME}*"):
            lock.unlink(missing_ok=True)
    return manifest


def _do_part(
    workspace: Workspace, given: Tokenizer | None, options: Options, report: Callable[[str], None]
) -> Manifest | None:
    with _locked(workspace.out / LOCK_NAME, report):
        if manifest := workspace.finished():
            return manifest
        workspace.claim()
        if not (tokenizer := workspace.saved_tokenizer()):
            tokenizer = given or _train(workspace.files, workspace.recipe, options.workers, report)
            tokenizer.save(workspace.folder)
        part = workspace.part(options.part)
        if part.is_stale:
            report("An input file has changed, so some of the work is done again.")
            part.drop_stale_work()
        if options.parts > 1:
            part.save()  # From here on, another recipe cannot take the folder from under this task.
    if not part.state.is_finished:
        _encode(part, workspace, tokenizer, options.workers, report)
    with _locked(workspace.out / LOCK_NAME, report):
        return workspace.finish(tokenizer)


def _recipe(files: Sequence[InputFile], options: Options, given: Tokenizer | None) -> Recipe:
    return Recipe(
        paths=paths_hash(files),
        stamp=running_stamps(files)[-1],
        field=options.field,
        held_out=options.held_out,
        skip_bad=options.skip_bad,
        vocab_size=options.tokenizer if isinstance(options.tokenizer, int) else None,
        tokenizer=given.record.sha256 if given else None,
        eos_id=given.eos_id if given else None,
        parts=options.parts,
    )


@contextmanager
def _locked(path: Path, report: Callable[[str], None]) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        report(f"Waiting for another process that is preparing {path.parent}.")
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()


def _useful_workers(files: Sequence[InputFile], workers: int) -> int:
    return max(1, min(workers, sum(file.size for file in files) // MIN_BYTES_PER_WORKER))


def _train(
    files: Sequence[InputFile], recipe: Recipe, workers: int, report: Callable[[str], None]
) -> Tokenizer:
    assert recipe.vocab_size
    sample = Sample(recipe.vocab_size)
    jobs = ((job, sample.ceiling) for job in read_jobs(files, recipe.field, Position()))
    skipped: Counter[str] = Counter()
    held_out = 0
    with (
        progress_display("Sampling", 0, sum(file.size for file in files)) as show,
        closing(ordered_map(ExcerptFinder(recipe), jobs, _useful_workers(files, workers))) as results,
    ):
        for found in results:
            sample.add(found.excerpts)
            skipped += found.skipped
            held_out += found.held_out
            show(found.end.disk_bytes)
    if not (excerpts := sample.excerpts()):
        raise nothing_to_train_on(held_out, skipped)
    report(f"Training a tokenizer on a sample of {decimal(sum(map(len, excerpts)))}.")
    tokenizer = train_tokenizer(excerpts, recipe.vocab_size)
    if tokenizer.vocab_size < recipe.vocab_size:
        report(f"The text is too short for {recipe.vocab_size:,} pieces; it gave {tokenizer.vocab_size:,}.")
    return tokenizer


def _encode(
    part: Part, workspace: Workspace, tokenizer: Tokenizer, workers: int, report: Callable[[str], None]
) -> None:
    files, start = part.files, part.state.latest.position
    total = sum(file.size for file in files)
    if start.disk_bytes:
        report(f"Continuing from {start.disk_bytes / total:.1%}.")
    encoder = Encoder(workspace.recipe, workspace.folder)
    jobs = read_jobs(files, workspace.recipe.field, start)
    with (
        progress_display("Encoding", start.disk_bytes, total) as show,
        closing(ordered_map(encoder, jobs, _useful_workers(files, workers))) as results,
    ):
        for position in part.write(results, tokenizer.dtype):
            show(position.disk_bytes)
