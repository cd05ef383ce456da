"""From the records of supervised fine-tuning to examples: tokens, with a loss on the answers.

`records` has the forms of a record, and `parsing` reads each as one conversation, with its
`messages` and tool `calls`. `keys` says what the other keys mean. `fitting` gives the conversation
the shape that its `template` reads, and checks that all of it is written. `encoder` tokenizes it
and finds the answers. `named` holds templates for tokenizers that have none.
"""
