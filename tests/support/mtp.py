"""The MTP head in plain torch. transformers drops it, so this follows the definition in vLLM 0.26.

There, position i takes token i + 1 and the model's normalized hidden state at i. Each further draft takes the
last draft and the head's own normalized output. The tensor names are those that vLLM's loader reads.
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


class MtpOracle(nn.Module):
    """Makes a random head for the model in `folder`, and saves it there."""

    def __init__(self, folder):
        super().__init__()
        model = Oracle(folder).model
        size, decoder = model.config.hidden_size, model.model
        layers, norm = decoder.layers[-1:], getattr(decoder, "norm", None) or decoder.norm_f
        if model.config.model_type == "nemotron_h":  # Its head has a layer of attention and one of experts.
            by_type = {layer.block_type: layer for layer in decoder.layers}
            layers = by_type["full_attention"], by_type["moe"]
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(norm) for _ in range(3)
        )
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.layers = nn.ModuleList(map(copy.deepcopy, layers))
        randomize(self)
        self.models = [model]  # A list keeps it out of the state dict.

        tensors = {_stored_name(model.config, name): tensor for name, tensor in self.state_dict().items()}
        if model.config.model_type == "nemotron_h":  # It was published with separate experts.
            for projection in ("up_proj", "down_proj"):
                for expert, matrix in enumerate(tensors.pop(f"mtp.layers.1.mixer.experts.{projection}")):
                    tensors[f"mtp.layers.1.mixer.experts.{expert}.{projection}.weight"] = matrix.clone()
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
        hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts)):
            embeddings = model.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:count]]))
            halves = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)
            output, length = self.fc(torch.cat(halves, dim=-1)), hidden.shape[1]
            positions, angles = torch.arange(length)[None], None
            if rotary := getattr(model.model, "rotary_emb", None):
                angles = rotary(
                    output, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions
                )
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            for layer in self.layers:
                output = layer(output, position_embeddings=angles, attention_mask=mask)
            last = self.norm(output[:, -1:])
            hidden = torch.cat([hidden, last], dim=1)
            rows.append(model.lm_head(last)[0, 0])
        return torch.stack(rows)
