"""The reference mixture of experts (MoE) in plain torch, which runs one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from backends.kernels.interface import MIN_SCORE_SUM, Experts, SharedExpert
from backends.kernels.reference import ReferenceKernels
from backends.quantization.packed import Matrix


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Returns `topk_weights` and `topk_ids`, both [tokens, top_k]."""
    scoring, logits = experts.scoring, logits.float()
    if scoring.soft_cap:
        logits = (logits / scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    scores = logits.softmax(1) if scoring.function == "softmax" else logits.sigmoid()
    del logits
    corrected = scores if experts.correction_bias is None else scores + experts.correction_bias
    if scoring.is_grouped:
        groups = torch.unflatten(corrected, 1, (scoring.num_groups, -1))
        dropped = groups.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, scoring.top_groups :]
        corrected = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(
            1
        )
    topk_ids = corrected.topk(experts.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if experts.renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + MIN_SCORE_SUM
    if experts.expert_scales is not None:
        topk_weights *= experts.expert_scales[topk_ids]
    return topk_weights.mul_(scoring.scaling_factor), topk_ids


def reference_moe(
    linear: Callable[[Tensor, Matrix, Tensor | None], Tensor],
    inputs: Tensor,
    logits: Tensor,
    experts: Experts,
    shared: SharedExpert | None,
) -> Tensor:
    def project(rows: Tensor, stack: Matrix, biases: Tensor | None, index: int) -> Tensor:
        return linear(rows, stack[index], None if biases is None else biases[index])

    weights, (topk_weights, topk_ids) = experts.weights, route(logits, experts)
    first, num_held = weights.first_expert, weights.num_held
    counts = topk_ids.flatten().bincount()[first : first + num_held]
    slots = weights.cache.fetch(topk_ids).tolist() if weights.cache and len(inputs) else range(num_held)
    output = torch.zeros_like(inputs, dtype=torch.float32)
    for index in counts.nonzero()[:, 0].tolist():
        tokens, ranks = torch.where(topk_ids == first + index)
        result = project(inputs[tokens], weights.gate_up, weights.gate_up_bias, slots[index])
        result = ReferenceKernels().act_and_mul(result, experts.activation)
        result = project(result, weights.down, weights.down_bias, slots[index])
        output.index_add_(0, tokens, result.float().mul_(topk_weights[tokens, ranks, None]))
        del result
    if shared and shared.gate is not None:
        output.addcmul_(shared.output, linear(inputs, shared.gate, None).float().sigmoid_())
    elif shared:
        output += shared.output
    return output.to(inputs.dtype)
