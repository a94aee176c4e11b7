"""Gives a trainer its first state: the run's newest checkpoint, another run's, imported or new weights."""

from normstack.configs.errors import InputError
from normstack.data_pipeline.corpus import Corpus
from normstack.parallel.checkpoint_tensors import TensorReader
from normstack.parallel.state import fill
from normstack.parallel.zero import WEIGHT
from normstack.training.checkpoints import Checkpoints
from normstack.training.continuation import (
    IMPORTED_FROM,
    TRAINING_KEYS,
    changes,
    check_branch,
    check_resume,
    has_same_samples,
)
from normstack.training.state import Health, RunState


def resume(checkpoints: Checkpoints, corpus: Corpus) -> RunState | None:
    """The state of the run's newest intact checkpoint, loaded; None if it has never had one."""
    config, folder = checkpoints.trainer.config, checkpoints.folder
    found = checkpoints.newest_intact()
    if found is None:
        if step := checkpoints.world.on_leader(folder.read_record).get("checkpoint"):
            raise InputError(
                f"{folder.checkpoints}: is empty, but the run had reached step {step}. Restore a checkpoint; "
                f"to start again, change run.dir or delete {folder.path}."
            )
        return None
    path, manifest = found
    check_resume(config, corpus, manifest)
    checkpoints.say(f"Resuming from {path}.")
    if changed := changes(config, manifest, TRAINING_KEYS):
        checkpoints.say(f"Changed since then: {', '.join(changed.values())}.")
    return checkpoints.load(path, manifest)


def start_anew(checkpoints: Checkpoints, corpus: Corpus) -> RunState:
    config = checkpoints.trainer.config
    if (path := config.run.start_from) is None:
        checkpoints.trainer.initialise()
        return RunState()
    manifest = checkpoints.verified_manifest(path)
    check_branch(config, corpus, manifest)
    if IMPORTED_FROM in manifest:
        checkpoints.say(f"Starting from the weights of {manifest[IMPORTED_FROM]}.")
        fill(checkpoints.trainer.engine, [WEIGHT], TensorReader(path).value_of)
        return RunState()
    checkpoints.say(f"Branching from {path}.")
    state = checkpoints.load(path, manifest)
    state.event_file_sizes = {}
    if not has_same_samples(config, corpus, manifest):
        checkpoints.say(
            "The data, seed or sequence length differs, so the sample order starts from its beginning."
        )
        state.next_sample, state.left_out, state.health = 0, [], Health()
    return state
