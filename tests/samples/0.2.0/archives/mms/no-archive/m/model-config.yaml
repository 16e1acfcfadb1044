jobQueueSize: 7
