"""Loads an export as its users will, and compares it with our own model and tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normstack.configs.errors import InputError, RunError
from normstack.data_pipeline.tokenizer import HARD_TEXT, Tokenizer
from normstack.model.language_model import LanguageModel

TOLERANCE = 1e-4
CHECKED_TOKENS, PROMPT_TOKENS, PADDING, NEW_TOKENS = 128, 8, 3, 4
HARD_TEXTS = (
    HARD_TEXT,
    "",
    "The model's 1,000 blocks didn't diverge in 2025.",
    "  two before, three after   ",
    "".join(" " * run + "x" for run in range(1, 40)),
    "a\r\n\r\n\tb\n\n\n\t\t c\x0b\x00\u00a0d",
    "非常深的语言模型。ディープ 깊은 глубокий عميق",
    "👩‍👩‍👧 🇳🇴 e\u0301 \ufeff\ufffd",
    "<s>a</s><unk> <pad><|endoftext|> <0x41> [EOS]",
    "a \u2581literal\u2581\u2581 mark",
)


class Comparison(NamedTuple):
    subject: str
    miss: float
    largest: float

    @classmethod
    def of(cls, subject: str, found: Tensor, expected: Tensor) -> "Comparison":
        return cls(subject, (found - expected).abs().max().item(), expected.abs().max().item())

    @property
    def holds(self) -> bool:
        return self.miss <= TOLERANCE * max(1.0, self.largest)  # rounding is in proportion to size

    def __str__(self) -> str:
        return f"{self.subject} by at most {self.miss:.1e}; the largest logit is {self.largest:.3g}."


def check_tokenizer(ours: Tokenizer, folder: Path) -> str:
    from transformers import AutoTokenizer, PretrainedConfig

    # Given a config, transformers does not ask to run the model's code in order to read one.
    theirs: Any = AutoTokenizer.from_pretrained(folder, config=PretrainedConfig())
    texts = [*HARD_TEXTS, f"a{ours.eos_token} b", ours.decode(range(0, ours.vocab_size, 7))]
    for text in texts:
        if theirs(text)["input_ids"] != ours.encode(text) or theirs.eos_token_id != ours.eos_id:
            raise InputError(
                f"transformers cannot reproduce this tokenizer: its ids differ for {text[:60]!r}. "
                "Pass --without-tokenizer to export the model alone."
            )
    return f"Token ids are identical on {len(texts)} hard texts."


@torch.no_grad()
def check_model(ours: LanguageModel, folder: Path, seq_len: int) -> list[str]:
    from transformers import AutoModelForCausalLM

    theirs: Any = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
    length = max(PROMPT_TOKENS, min(seq_len, CHECKED_TOKENS))
    tokens = torch.randint(ours.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    # An export's attention is plainly causal, which a document mask equals only within a document.
    if (end := ours.decoder.blueprint.document_end) is not None:
        tokens[tokens == end] = (end + 1) % ours.vocab_size
    comparisons = _compare(ours, theirs, tokens)
    lines = [str(comparison) for comparison in comparisons]
    if not all(comparison.holds for comparison in comparisons):
        # Hundreds of blocks can amplify fp32's rounding. In fp64 that vanishes, and a fault does not.
        comparisons = _compare(ours.double(), theirs.double(), tokens)
        lines += [f"In fp64: {comparison}" for comparison in comparisons]
    if not all(comparison.holds for comparison in comparisons):
        raise RunError(
            "\n  ".join([f"the export failed its check at {TOLERANCE:.0e}, and is not kept.", *lines])
        )
    return lines


def _compare(ours: LanguageModel, theirs: Any, tokens: Tensor) -> list[Comparison]:
    expected = ours(tokens)
    if not expected.isfinite().all():
        raise InputError("This checkpoint's logits are not finite. Name an earlier one.")
    return [
        Comparison.of("Logits differ from normstack's", theirs(tokens).logits, expected),
        Comparison.of(
            "Cached, left-padded generation differs from uncached", *_generate_twice(theirs, tokens)
        ),
    ]


def _generate_twice(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Logits are compared and not tokens, since rounding may break a tie either way."""
    prompts = tokens[:, :PROMPT_TOKENS]
    mask = torch.ones_like(prompts)
    mask[0, :PADDING] = 0
    cached = model.generate(
        prompts,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = cached.sequences[0, PADDING:-1], cached.sequences[1, :-1]
    uncached = [model(row[None], use_cache=False).logits[0, -NEW_TOKENS:] for row in rows]
    return torch.stack(cached.logits, 1), torch.stack(uncached)
