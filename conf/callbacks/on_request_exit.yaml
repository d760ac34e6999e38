on_request_exit: {}
