"""The MTP head in plain torch. transformers drops it, so this follows the definition in vLLM 0.26.

There, position i takes token i + 1 and the model's normalized hidden state at i. Each further draft takes the
last draft and the head's own normalized output. The tensor names are those that vLLM's loader reads.
Qwen4's head follows SGLang's `qwen4_exp_mtp.py`, and takes the residual lanes in place of normalized states.
"""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.families import randomize
from tests.support.oracle import Oracle

_DEEPSEEK_NAMES = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}


_NEMOTRON_NAMES = {
    "layers.": "layers.",
    "fc.": "layers.0.eh_proj.",
    "pre_fc_norm_embedding.": "layers.0.enorm.",
    "pre_fc_norm_hidden.": "layers.0.hnorm.",
    "norm.": "layers.1.final_layernorm.",
}


def _stored_name(config, name):
    if config.model_type == "nemotron_h":
        start = next(filter(name.startswith, _NEMOTRON_NAMES))
        return f"mtp.{_NEMOTRON_NAMES[start]}{name.removeprefix(start)}"
    if not hasattr(config, "first_k_dense_replace") and not hasattr(config, "kv_lora_rank"):
        return f"mtp.{name}"
    start = next(filter(name.startswith, _DEEPSEEK_NAMES))
    return f"model.layers.{config.num_hidden_layers}.{_DEEPSEEK_NAMES[start]}{name.removeprefix(start)}"


def separate_experts(name, tensor):
    """Returns each expert's matrices if this is transformers' stack of them, and otherwise only it."""
    module, _, stack = name.rpartition(".")
    if not (module.endswith("experts") and tensor.dim() == 3):
        return {name: tensor}
    projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return {
        f"{module}.{expert}.{projection}.weight": rows.clone()
        for expert, matrix in enumerate(tensor)
        for projection, rows in zip(projections, matrix.chunk(len(projections)), strict=True)
    }


class MtpOracle(nn.Module):
    """Makes a random head for the model in `folder`, and saves it there."""

    def __init__(self, folder):
        super().__init__()
        model = Oracle(folder).model
        size, decoder = model.config.hidden_size, model.model
        layers, self.has_lanes = decoder.layers[-1:], hasattr(decoder, "hyper_connection_mixer")
        if model.config.model_type == "nemotron_h":  # Its head has a layer of attention and one of experts.
            by_type = {layer.block_type: layer for layer in decoder.layers}
            layers = by_type["full_attention"], by_type["moe"]
            config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
            (folder / "config.json").write_text(json.dumps(config))
        if self.has_lanes:
            self.hyper_connection_mixer = mixer = copy.deepcopy(decoder.hyper_connection_mixer)
            norm = type(mixer.hc_norm)
            self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(size), norm(mixer.hc_count * size)
            self.fc_embedding, self.fc_hidden = (nn.Linear(size, size, bias=False) for _ in range(2))
        else:
            norm = getattr(decoder, "norm", None) or decoder.norm_f
            self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = map(copy.deepcopy, [norm] * 3)
            self.fc = nn.Linear(2 * size, size, bias=False)
        self.layers = nn.ModuleList(map(copy.deepcopy, layers))
        randomize(self)
        self.models = [model]  # A list keeps it out of the state dict.

        tensors = {_stored_name(model.config, name): tensor for name, tensor in self.state_dict().items()}
        if not model.config.model_type.startswith("qwen"):  # The others were published with separate experts.
            tensors = dict(item for stack in tensors.items() for item in separate_experts(*stack).items())
        if (single_file := folder / "model.safetensors").exists():
            save_file(load_file(single_file) | tensors, single_file)
            return
        index_file = folder / "model.safetensors.index.json"
        index = json.loads(index_file.read_text())
        index["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
        index_file.write_text(json.dumps(index))
        save_file(tensors, folder / "mtp.safetensors")

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts):
        """Returns the logits from which each of `drafts` was chosen, one after the other."""
        (model,), rows = self.models, []
        hidden = self._model_hidden(tokens[:-1])
        for count in range(len(drafts)):
            embeddings = model.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:count]]))
            output = self._combine(self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden))
            length = hidden.shape[1]
            positions, angles = torch.arange(length)[None], None
            if rotary := getattr(model.model, "rotary_emb", None):
                angles = rotary(
                    output, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions
                )
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            for layer in self.layers:
                output = layer(output, position_embeddings=angles, attention_mask=mask)
            last = (self.hyper_connection_mixer if self.has_lanes else self.norm)(output[:, -1:])
            hidden = torch.cat([hidden, output[:, -1:] if self.has_lanes else last], dim=1)
            rows.append(model.lm_head(last)[0, 0])
        return torch.stack(rows)

    def _model_hidden(self, tokens):
        decoder, lanes = self.models[0].model, []
        with decoder.layers[-1].register_forward_hook(lambda *arguments: lanes.append(arguments[-1])):
            normed = decoder(torch.tensor([tokens]), use_cache=False).last_hidden_state
        return lanes[0] if self.has_lanes else normed

    def _combine(self, embeddings, hidden):
        if not self.has_lanes:
            return self.fc(torch.cat([embeddings, hidden], dim=-1))
        lanes = self.fc_hidden(hidden.unflatten(-1, (-1, embeddings.shape[-1])))
        return (lanes + self.fc_embedding(embeddings)[..., None, :]).flatten(-2)
