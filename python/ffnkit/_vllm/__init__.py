"""The plug-in for vLLM.

hook.py gets each model when its weights are loaded and sharded, but not yet repacked. walk.py then gives the layers
that it can take another `quant_method` (linears.py, experts.py), and afterwards fuses what lies around them (mlps.py,
routers.py). Whatever raises on the way leaves its layer to vLLM, with the reason in the log. norms.py works later, on
the graphs that vLLM compiles.
"""
