"""Takes over a model's layers. Nothing here knows transformers.

tracer.py runs a forward on symbols. planning.py has dense.py, experts.py, routers.py or blocks.py match the expression
that comes out, and give a plan. install.py gives the module a forward that asks its takeover (takeover.py) to run that
plan, or else the original.
"""
