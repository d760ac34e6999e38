from trainer.engine.compile import has_native_back_end

collect_ignore_glob = [] if has_native_back_end() else ["test_*.py"]
