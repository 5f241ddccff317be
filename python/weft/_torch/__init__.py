"""Translates ATen graphs into Weft programs.

backend         hands PyTorch's tracer the decompositions and the partitioner
caching         keeps compiled graphs for other processes
streams         cuts a graph where it uses streams or events
guards          sends the calls that break the trace's assumptions to PyTorch
norms           decomposes the norms
resampling      keeps `interpolate` and `grid_sample` whole
contractions    decides which matmuls and which attention are Weft's
refusals        finds the ops whose arguments eager refuses
causal          tells PyTorch's attention that a mask is causal, which `elements` proves
rewrites        reshapes the traced graph around library calls and saved tensors, with `layouts`
operators       defines the ops that `rewrites` adds, so that PyTorch can trace and run them too
partition       chooses what the forward pass saves
passes          compiles each pass, by the steps from here on
flex            spells `flex_attention` out
mutations       gives an op that writes its arguments the tensors themselves
bodies          compiles the bodies of nested regions, branches and loops
regions         decides which nodes form each program, and which values are stored
reuse           lets results overwrite dead tensors
translate, ops  write a region as .weft text, with the builder in `program`
wrapper         writes the Python function that calls the programs and PyTorch in turn
executable      holds that function as data
runtime         compiles and loads the programs
cuda_graphs     replays a pass as a CUDA graph
"""
