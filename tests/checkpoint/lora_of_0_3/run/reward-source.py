def score(question, answer, response):
    return len(response) % 2
