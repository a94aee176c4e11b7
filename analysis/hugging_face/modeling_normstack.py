"""normstack's decoder behind transformers' interface. The equations are in the files that this imports."""

from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from normstack.analysis.hugging_face.names import SETTINGS
from normstack.model.blueprint import Blueprint
from normstack.model.decoder import EMBEDDING, HEAD, Decoder
from normstack.model.decoding import continue_logits
from normstack.model.schemes.base import REGISTRY
from normstack.parallel.layers import ColumnLinear, RowLinear, Vocabulary, weighted_modules
from normstack.parallel.projection import Activation


class NormstackConfig(PretrainedConfig):
    """Llama's names where they apply; the other settings are under `normstack`."""

    model_type = "normstack"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012


class NormstackForCausalLM(PreTrainedModel, GenerationMixin):
    """Holds the weights under their checkpoint names, and lends them to a decoder that has none."""

    config_class = NormstackConfig
    base_model_prefix = "model"
    _tied_weights_keys = {HEAD: EMBEDDING}  # noqa: RUF012
    _supports_sdpa = True

    def __init__(self, config: NormstackConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            decoder = Decoder(_blueprint(config))
        self._place(EMBEDDING, nn.Embedding(config.vocab_size, config.hidden_size))
        self._place(HEAD, nn.Linear(config.hidden_size, config.vocab_size, bias=False))
        for path, module in list(decoder.named_modules()):
            if isinstance(module, ColumnLinear | RowLinear):
                for piece in module.pieces:
                    self._place(piece.name, nn.Linear(piece.shape[1], piece.shape[0], bias=False))
                decoder.set_submodule(path, _Layers(self, [piece.name for piece in module.pieces]))
            elif isinstance(module, Vocabulary):
                decoder.set_submodule(path, _Layers(self, [HEAD]))
        self._borrowers = weighted_modules(decoder)
        for piece in (module.pieces[0] for module in self._borrowers):
            owner, _, name = piece.name.rpartition(".")
            self._container(owner).register_parameter(name, nn.Parameter(torch.zeros(piece.shape)))
        self._decoder = (decoder,)  # in a tuple, torch does not count it as a submodule
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.get_submodule(_layer(EMBEDDING))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: DynamicCache | None = None,  # the cache's name in older transformers
        **options: Any,
    ) -> CausalLMOutputWithPast:
        for name in ("inputs_embeds", "output_attentions", "output_hidden_states"):
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"normstack models do not support {name}")
        if attention_mask is not None and attention_mask.dim() != 2:
            raise ValueError("normstack models take an attention mask of [batch, tokens]")
        cache = past_key_values if cache is None else cache
        cache = DynamicCache() if use_cache and cache is None else cache
        if cache is not None:
            if not isinstance(cache, DynamicCache):
                raise ValueError("normstack models support only DynamicCache")
            cache.layer_class_to_replicate = DynamicLayer  # a scheme may attend more than once a block
        for module in self._borrowers:  # each time, since loading and moving replace parameters
            module.weight = self.get_parameter(module.pieces[0].name)
        (decoder,) = self._decoder
        decoder.typical_weight = next(self.parameters())  # it takes its precision from its first weight
        is_text = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        logits = continue_logits(decoder, input_ids, cache, is_text, position_ids, logits_to_keep)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, cast(Any, logits), cache)

    def _place(self, weight: str, layer: nn.Module) -> None:
        owner, _, name = _layer(weight).rpartition(".")
        self._container(owner).add_module(name, layer)

    def _container(self, path: str) -> nn.Module:
        module: nn.Module = self
        for name in filter(None, path.split(".")):
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        return module


class _Layers(nn.Module):
    """Stands in for a fused matrix by calling ordinary layers, which adapters may have wrapped."""

    def __init__(self, owner: nn.Module, weights: list[str]) -> None:
        super().__init__()
        self.owner, self.paths = (owner,), [_layer(weight) for weight in weights]

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        embedding = self.owner[0].get_submodule(_layer(EMBEDDING))
        if not x.is_floating_point():
            return embedding(x)
        x = (activation.forward(x) if activation else x).to(next(embedding.parameters()).dtype)
        outputs = [self.owner[0].get_submodule(path)(x) for path in self.paths]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def _layer(weight: str) -> str:
    return weight.removesuffix(".weight")


def _blueprint(config: Any) -> Blueprint:
    settings = config.normstack | {ours: getattr(config, theirs) for ours, theirs in SETTINGS.items()}
    model: Any = SimpleNamespace(**settings)
    scheme = REGISTRY[model.scheme](model.layers, model.width)
    scheme.constants.update(model.constants)
    return Blueprint(model, scheme, config.vocab_size)
