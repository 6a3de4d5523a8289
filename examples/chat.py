"""Chat fine-tuning under the Transformers trainer: whole conversations share rows, and only the answers are learnt.

python examples/chat.py FOLDER    # or under torchrun; a second run goes on from the last checkpoint
"""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from webloader import Fit, MultiWebLoader, Source, TarWriter
from webloader.huggingface import Trainer

folder = Path(sys.argv[1])
arguments = TrainingArguments(folder, max_steps=6, save_steps=3, learning_rate=0.01, use_cpu=True)

# Stand-ins for your shards, and for `from_pretrained`.
with arguments.main_process_first():
    if not (folder / "chats.tgz").exists():
        with TarWriter(folder / "chats.tgz") as shard:
            for n in range(200):
                turns = {"user": f"Count to {n % 9}.", "assistant": " ".join(map(str, range(n % 9 + 1)))}
                shard.write({"__key__": n, "json": [{"role": r, "content": text} for r, text in turns.items()]})
letters = ByteLevelBPETokenizer()
letters.train_from_iterator([], show_progress=False)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters._tokenizer)
tokenizer.chat_template = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }};{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))


def tokenize(sample):
    chat = tokenizer.apply_chat_template(sample["json"], return_dict=True, return_assistant_tokens_mask=True)
    ids, is_answer = torch.tensor(chat["input_ids"]), torch.tensor(chat["assistant_masks"]).bool()
    return {"input_ids": ids, "labels": ids.where(is_answer, -100)}


def chats(subset, **options):
    source = Source(folder / "chats.tgz", subset=subset)
    return MultiWebLoader(source, map=tokenize, batching=Fit(256), batch_size=2, converters="torch", **options)


def for_megatron(batch):
    """What torchtitan and Megatron take instead: shifted labels, and where each conversation starts and ends."""
    labels = batch["labels"].roll(-1, 1)  # a first label is always -100
    return {**batch, "labels": labels, "cu_seqlens": batch["cu_seq_lens_q"]}


validation = chats((0, 0.1))
trainer = Trainer(model, arguments, train_dataset=chats((0.1, 1), epochs=None, shuffle=True), eval_dataset=validation)
trainer.train(get_last_checkpoint(folder))
print(f"loss for each token of the answers: {trainer.evaluate()['eval_loss']:.3f}")
