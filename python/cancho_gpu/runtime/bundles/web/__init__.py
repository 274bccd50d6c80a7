"""ES modules: plans built for browsers and Node, over WebAssembly or WebGPU."""
