def loss(logprobs, advantages):
    return -advantages * logprobs
