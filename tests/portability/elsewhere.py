"""Runs exports as on a machine with only torch and transformers: `elsewhere.py FOLDER EXPORT...`."""

import sys
from pathlib import Path

ABSENT = ("normstack", "pydantic", "triton", "deepspeed", "megatron", "sentencepiece", "accelerate")


def main(folder, *exports):
    sys.modules.update(dict.fromkeys(ABSENT))
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    tokens, results = load_file(Path(folder, "inputs.safetensors"))["tokens"], {}
    for export in map(Path, exports):
        trust = any(export.glob("*.py"))
        model = AutoModelForCausalLM.from_pretrained(export, trust_remote_code=trust)
        results[f"{export.name}/logits"] = model(tokens).logits.contiguous()
        tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=trust)
        prompts = tokenizer(["ab", "a longer </s> prompt"], padding=True, return_tensors="pt")
        for use_cache in (True, False):
            results[f"{export.name}/{use_cache}"] = model.generate(
                **prompts, max_new_tokens=5, eos_token_id=None, use_cache=use_cache
            )
    save_file(results, Path(folder, "results.safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
