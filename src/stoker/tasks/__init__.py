"""The typed handlers of models that come with no code. Like any handler, they run only in workers.

`domain/tasks.py` lists them, and `store/pretrained.py` chooses one for a model.
"""
