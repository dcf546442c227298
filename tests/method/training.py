def run_steps(trainer):
    trainer.prepare()
    return [trainer.step(index) for index in range(trainer.num_steps)]
