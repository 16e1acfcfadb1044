minWorkers: 1  # so that all requests share one running batch
continuousBatching: true
batchSize: 8
startupTimeout: 600  # the first start downloads the model

handler:
  model: distilbert/distilgpt2
