lr_milestones: {}
