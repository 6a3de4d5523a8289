"""Text in Parquet and JSON Lines, mixed by weight, tokenized and packed into rows. Needs `tokenizers` and `pyarrow`."""

import gzip
import json
import tempfile
from itertools import chain, islice

import pyarrow.parquet
from tokenizers import ByteLevelBPETokenizer

from webloader import MultiWebLoader, Pack, Source

TEXTS = {
    "web": [f"Page {n} says that it is {'very ' * (n % 9)}sunny." for n in range(200)],
    "code": [f"def add_{n}(x):\n    return x + {n}\n" for n in range(50)],
    "books": [f"Chapter {n}. " + "It was a long night. " * 12 for n in range(10)],
}
tokenizer = ByteLevelBPETokenizer()  # a real job loads its model's, as with Tokenizer.from_pretrained("gpt2")
tokenizer.train_from_iterator(chain(*TEXTS.values()), 400, special_tokens=["<end>"], show_progress=False)

with tempfile.TemporaryDirectory() as folder:
    for name in "code", "books":
        pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS[name]}), f"{folder}/{name}.parquet")
    with gzip.open(f"{folder}/web.jsonl.gz", "wt") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in TEXTS["web"])

    loader = MultiWebLoader(
        {
            "web": Source(f"{folder}/web.jsonl.gz", weight=6, select=lambda sample: len(sample["text"]) > 40),
            "code": Source(f"{folder}/code.parquet", weight=3),
            "books": Source(f"{folder}/books.parquet", weight=1),
        },
        epochs=None,
        shuffle=True,
        fields="text",
        transforms=lambda text: tokenizer.encode(text).ids,
        batching=Pack(128, separator=tokenizer.token_to_id("<end>")),
        batch_size=4,
        converters="torch",
    )
    for tokens, positions in islice(loader, 20):  # positions are what attention needs to keep documents apart
        assert (positions[:, 1:] == 0).equal(tokens[:, :-1] == tokenizer.token_to_id("<end>"))
    counts = {name: source["samples"] for name, source in loader.stats().sources.items()}
    print(tuple(tokens.shape), {name: round(count / sum(counts.values()), 1) for name, count in counts.items()})
