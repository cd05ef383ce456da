"""From the records of supervised fine-tuning to examples: tokens, with a loss on the answers.

`records` reads each way of writing a conversation, `template` renders it and finds the assistant's
turns, and `encoder` tokenizes it. `named` holds templates for tokenizers that have none.
"""
