"""Other stacks' models at one of our configs' sizes. Each is imported only when it is asked for."""

import sys
from collections.abc import Callable, Collection
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from normstack.analysis.hugging_face.names import SETTINGS
from normstack.configs.schema import Config

Peer = tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]


def _token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def titan(config: Config, options: Collection[str]) -> Peer:
    """torchtitan 0.2.2's Llama 3, with each block and the loss compiled, as its trainer does."""
    for name in ("datasets", "datasets.distributed"):  # only its data loader needs them
        sys.modules[name] = mock.MagicMock()
    from torchtitan.models.llama3.model.args import TransformerModelArgs
    from torchtitan.models.llama3.model.model import Transformer

    ours = config.model
    sizes = TransformerModelArgs(
        dim=ours.width,
        n_layers=ours.layers,
        n_heads=ours.heads,
        n_kv_heads=ours.key_heads,
        vocab_size=config.data.vocab_size,
        max_seq_len=config.data.seq_len,
        ffn_dim_multiplier=1 / ours.width,  # almost nothing, which it rounds up to `multiple_of`
        multiple_of=ours.inner_width,
    )
    model = Transformer(sizes)
    with torch.no_grad():
        model.init_weights()
    if "fp8" in options:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.layers)
    for name, block in model.layers.named_children():
        model.layers.register_module(name, torch.compile(block, fullgraph=True))
    loss = torch.compile(_token_loss)
    return model, lambda tokens, targets: loss(model(tokens), targets)


def hf(config: Config, options: Collection[str]) -> Peer:
    """transformers' Llama."""
    from transformers import LlamaConfig, LlamaForCausalLM

    if "liger" in options:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    ours = config.model.model_copy(
        update={"kv_heads": config.model.key_heads, "ffn_width": config.model.inner_width}
    )
    sizes = {theirs: getattr(ours, name) for name, theirs in SETTINGS.items()}
    sizes |= {"vocab_size": config.data.vocab_size, "max_position_embeddings": config.data.seq_len}
    model = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"use_cache": False}))
    return model, lambda tokens, _targets: model(input_ids=tokens, labels=tokens).loss


def torchscale(config: Config, _options: Collection[str]) -> Peer:
    """The DeepNorm authors' decoder. Its FFN has two matrices, so it is wider for the same weights."""
    sys.modules["timm.models.layers"] = mock.MagicMock()  # only stochastic depth needs it
    from torchscale.architecture.config import DecoderConfig
    from torchscale.architecture.decoder import Decoder

    ours, vocab_size = config.model, config.data.vocab_size or 0
    sizes = DecoderConfig(
        vocab_size=vocab_size,
        decoder_layers=ours.layers,
        decoder_embed_dim=ours.width,
        decoder_attention_heads=ours.heads,
        decoder_ffn_embed_dim=ours.inner_width * 3 // 2,
        deepnorm=True,
    )
    model = Decoder(sizes, embed_tokens=nn.Embedding(vocab_size, ours.width))
    return model, lambda tokens, targets: _token_loss(model(tokens)[0], targets)


def mcore(config: Config, _options: Collection[str]) -> Peer:
    """megatron-core's GPT with its own layers, without Transformer Engine. Needs a GPU."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    ours = config.model
    sizes = TransformerConfig(
        num_layers=ours.layers,
        hidden_size=ours.width,
        num_attention_heads=ours.heads,
        num_query_groups=ours.key_heads,
        ffn_hidden_size=ours.inner_width,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias_activation_fusion=True,
    )
    layers, data = get_gpt_layer_local_spec(normalization="RMSNorm"), config.data
    model = GPTModel(sizes, layers, data.vocab_size, data.seq_len, position_embedding_type="rope")
    return model, lambda tokens, targets: model(tokens, None, None, labels=targets).mean()


PEERS = {peer.__name__: peer for peer in (titan, hf, torchscale, mcore)}
