"""Random sentence-transformers folders."""

import json
import string

import numpy as np

from loaders.settings.model import EMBEDDING_KEY, EmbeddingSettings
from loaders.sources.encoder import read_encoder_spec

SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *kinds):
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": paths[index],
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


def make_encoder(folder, family="bert", max_tokens=128, dtype="float32", **shape):
    """Each letter is a token, and two more frame a text."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    letters = string.ascii_lowercase
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(
        models.WordPiece({piece: id_ for id_, piece in enumerate(pieces)}, unk_token="[UNK]")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "pad_token_id": 1, "max_position_embeddings": max_tokens + 2, **SMALL, **shape}
    model = AutoModel.from_config(AutoConfig.for_model(family, **sizes))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_modules(folder, "Transformer", "Pooling", "Normalize")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_tokens})
    pooling = {"word_embedding_dimension": sizes["hidden_size"], "pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", pooling)
    return folder


def make_cross_encoder(folder, labels=1, **options):
    import torch
    from transformers import AutoModelForSequenceClassification

    make_encoder(folder, **options)
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels).save_pretrained(folder)
    for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        (folder / name).unlink()
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"model_max_length": 128})
    return folder


def read_model(folder, download="everything"):
    settings = EmbeddingSettings(embedding_model_name=str(folder)).as_model()
    return read_encoder_spec(EMBEDDING_KEY, settings, download)


def vectors_of(embeddings):
    return np.stack([np.frombuffer(embedding.vector, np.float32) for embedding in embeddings])
