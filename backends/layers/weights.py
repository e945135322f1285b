"""Loads the weights that a `ModelSpec` states for a shard, to the device or the host, and its adapters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from backends.kernels.interface import Norm
from backends.kernels.offload import OffloadOps, ReferenceOffloadOps
from backends.layers.decoder import DecoderLayer, Weights
from backends.layers.embedding import Embedding, PerLayerInputs
from backends.layers.layer_builder import LayerBuilder, LoadedWeights
from backends.layers.lora import LoraStack, stack_loras
from backends.layers.offload import ExpertCache, HostExperts, HostTable
from backends.protocol.lora_ids import lora_id_table
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.loader import MatrixLoader
from backends.quantization.packed import Matrix
from backends.quantization.quantize import EqualizedLayer, equalize_layer
from loaders.checkpoint.weight_files import read_floats
from loaders.models import ffn, weights
from loaders.models.lora import LoraAdapter
from loaders.models.ngram_embedding import ngram_table_role
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.models.tensors import layer_prefix
from loaders.models.weight_format import Formats
from loaders.planner.plan import NO_OFFLOAD, Offload

_TABLE_CHUNK_ELEMENTS = 2**23


class WeightLoader:
    def __init__(self, spec: ModelSpec, shard: Shard, matrices: MatrixLoader) -> None:
        self._spec = spec
        self._shard = shard
        self._matrices = matrices
        self._device = matrices.reader.device
        self._builder = LayerBuilder(spec, shard, matrices.dtype, self._device)

    def load_shard(self, offload: Offload = NO_OFFLOAD, ops: OffloadOps | None = None) -> Weights:
        spec, shard, ops = self._spec, self._shard, ops or ReferenceOffloadOps()
        stated = spec.outer_weights(shard)
        host_tables = {role: self._host_table(stated.pop(role), ops) for role in offload.tables}
        ngram_tables = {
            role: self._ngram_table(stated.pop(role), ops) for role in weights.host_tables(stated)
        }
        outer = self._load(stated, spec.formats, "", self._matrices)
        tables: dict[str, Matrix | HostTable] = {**outer.matrices, **host_tables}
        layers, expert_cache = self._load_layers(offload, ops, ngram_tables)
        lm_head = None
        if shard.layers.stop == spec.num_layers:
            lm_head = outer.matrices["embed_tokens" if spec.tie_word_embeddings else "lm_head"]
        scale = spec.hidden_size**0.5 if spec.family.scaled_embeddings else 1.0
        norm_eps = spec.norm_eps if spec.family.normalized_embeddings else None
        return Weights(
            dtype=self._matrices.dtype,
            device=self._device,
            embed_tokens=self._embedding(tables.get("embed_tokens"), scale, norm_eps),
            per_layer_inputs=self._per_layer_inputs(tables.get("per_layer_table"), outer),
            layers=layers,
            norm=outer.input_norm("norm", spec.hidden_size),
            lm_head=lm_head,
            mtp=self._builder.mtp_head(spec.mtp, outer) if spec.mtp and lm_head is not None else None,
            expert_cache=expert_cache,
        )

    def load_loras(self, adapters: tuple[LoraAdapter, ...]) -> LoraStack | None:
        if not adapters:
            return None
        spec, shard, pairs, layers = self._spec, self._shard, defaultdict(list), []
        for index, adapter in enumerate(adapters):
            for pair in adapter.pairs:
                pairs[pair.target].append((index, adapter.scaling, pair))
        for layer in range(shard.layers.start, shard.layers.stop):
            loader = self._layer_loader(layer)
            stacked = {
                role: stack_loras(weight, layer_prefix(layer), pairs, loader)
                for role, weight in spec.layers[layer].weights(spec.hidden_size, shard).items()
                if isinstance(weight, weights.Linear)
            }
            layers.append({role: lora for role, lora in stacked.items() if lora})
        return LoraStack(layers, ~torch.tensor(lora_id_table(adapters), device=self._device))

    def _load_layers(
        self, offload: Offload, ops: OffloadOps, ngram_tables: Mapping[str, Embedding]
    ) -> tuple[list[DecoderLayer], ExpertCache | None]:
        """Offloaded experts pass through the device a layer at a time, in the room of their future cache."""
        spec, shard, loaded, hosted = self._spec, self._shard, {}, {}
        for index in range(shard.layers.start, shard.layers.stop):
            layer, loader = spec.layers[index], self._layer_loader(index)
            loaded[index] = own = self._load(
                layer.weights(spec.hidden_size, shard), layer.formats, layer_prefix(index), loader
            )
            own.ngram_table = ngram_tables.get(ngram_table_role(index))
            if index in offload.layers and 0 not in own.matrices["experts_down"].shape:
                assert isinstance(layer.ffn, ffn.MoE)
                hosted[index] = HostExperts.copy_of(self._builder.take_experts(layer.ffn, own), self._device)
        cache = None
        if hosted:
            cache = ExpertCache(list(hosted.values()), offload.expert_slots, self._device, ops)
            for position, index in enumerate(hosted):
                loaded[index].cached_experts = cache.weights(position)
        return [self._builder.layer(spec.layers[index], own) for index, own in loaded.items()], cache

    def _host_table(self, table: weights.Linear | weights.Vector, ops: OffloadOps) -> HostTable:
        assert isinstance(table, weights.Linear)
        (part,), chunk_rows = table.parts, _TABLE_CHUNK_ELEMENTS // table.columns.size
        loader = replace(self._matrices, dtype=torch.float8_e4m3fn) if table.fp8_rows else self._matrices

        def chunks() -> Iterator[Tensor | GgmlMatrix]:
            for rows in part.chunks(chunk_rows):
                own = table._replace(parts=(part._replace(rows=(rows,)),))
                chunk = loader.linear(own, self._spec.formats, "")
                assert isinstance(chunk, Tensor | GgmlMatrix)
                yield chunk

        return HostTable.copy_of(chunks(), part.num_rows, self._device, ops)

    def _ngram_table(self, table: weights.Linear | weights.Vector, ops: OffloadOps) -> Embedding:
        assert isinstance(table, weights.Linear)
        (part,), rows = table.parts, self._host_table(table, ops)
        scale = self._matrices.reader.checkpoint[f"{part.module}.weight"].global_scale
        return Embedding(
            rows, self._matrices.dtype, part.rows[0].start, read_floats(scale).item() if scale else 1
        )

    def _layer_loader(self, index: int) -> MatrixLoader:
        """A layer that is quantized to 4 bits while loading is read through `EqualizedLayer`."""
        formats = (weight_format for _, weight_format in self._spec.layers[index].formats)
        if not any(each.kind == "int4" and each.stored_as == "floats" for each in formats):
            return self._matrices
        reader = equalize_layer(self._matrices.reader, self._spec, index)
        return replace(self._matrices, reader=reader)

    def _load(
        self, stated: weights.Weights, formats: Formats, prefix: str, loader: MatrixLoader
    ) -> LoadedWeights:
        loaded, spec, family = LoadedWeights(), self._spec, self._spec.family
        divisors: Mapping[str, Tensor] = (
            loader.reader.norm_divisors if isinstance(loader.reader, EqualizedLayer) else {}
        )
        for role, weight in stated.items():
            if isinstance(weight, weights.Linear):
                loaded.matrices[role] = loader.linear(weight, formats, prefix)
                loaded.biases[role] = loader.bias(weight, prefix)
            elif weight.is_norm:
                scales = (loader.vector(weight, prefix) + family.norm_offset(role)) / divisors.get(role, 1.0)
                epsilon = spec.post_norm_eps if role.startswith("post_") else None
                loaded.norms[role] = Norm(scales, epsilon or spec.norm_eps, centered=family.norm == "layer")
            else:
                loaded.vectors[role] = loader.vector(weight, prefix)
        return loaded

    def _embedding(
        self, table: Matrix | HostTable | None, scale: float, norm_eps: float | None = None
    ) -> Embedding | None:
        if table is None:
            return None
        assert isinstance(table, Tensor | GgmlMatrix | HostTable)
        return Embedding(table, self._matrices.dtype, self._shard.vocab.start, scale, norm_eps)

    def _per_layer_inputs(
        self, table: Matrix | HostTable | None, outer: LoadedWeights
    ) -> PerLayerInputs | None:
        per_layer = self._spec.layers[0].per_layer_embedding
        embedding = per_layer and self._embedding(table, per_layer.size**0.5)
        if not embedding:
            return None
        return PerLayerInputs(
            embedding, outer.matrices["per_layer_model_proj"], outer.norms["per_layer_model_norm"]
        )
