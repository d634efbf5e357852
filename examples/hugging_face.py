"""Fine-tunes distilgpt2, with no line of ours: `lightning-gpu-tools run examples/hugging_face.py`."""

from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

MODEL = "distilbert/distilgpt2"

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [each for text in topics.values() for each in text.split("\n\n") if len(each) > 200]
    samples = [tokenizer(each, truncation=True, max_length=32) for each in paragraphs]
    arguments = TrainingArguments(
        "fine_tuned",
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
    )
    Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=samples[:48],
        eval_dataset=samples[48:72],
    ).train()
