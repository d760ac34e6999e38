evaluate_at: {}
