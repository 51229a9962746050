def vowels(completion):
    return sum(map(completion.count, "aeiou")) / (1 + len(completion))


def pause(step, stop):
    if step == 2:
        stop()
