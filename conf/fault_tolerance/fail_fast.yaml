# Save and stop at the first fault.
replace_workers: false
repair: false
rollback: false
