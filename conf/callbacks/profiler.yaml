profiler: {}
