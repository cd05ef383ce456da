"""`node eval` and `node sample`.

`checkpoint` opens a model and continues a prompt, and `chatting` talks with it. `texts` tokenizes
the text or chats to evaluate on, and `scores` computes loss, perplexity and accuracy.
"""
