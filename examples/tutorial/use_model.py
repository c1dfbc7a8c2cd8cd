"""Uses the tutorial's model with nothing but transformers."""

from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("runs/orders/model")
model = AutoModelForCausalLM.from_pretrained("runs/orders/model")

question = "I paid 35 dollars and order 7421 is still not here.\nWhat is the order number?"
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
output = model.generate(**inputs, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
