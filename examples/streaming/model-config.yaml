startupTimeout: 600  # the first start downloads the model
