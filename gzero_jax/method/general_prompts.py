"""Everyday requests. The Solver is held to its own answers to them while it learns documents.

They also show the Proposer what a request looks like. None is among the probes, which have to show whether that worked.
"""

import numpy as np

GENERAL_PROMPTS = (
    "Tell me about volcanoes.",
    "Write a note to my landlord about a dripping tap.",
    "What is the capital of Australia?",
    "How do I get a coffee stain out of a shirt?",
    "Write a Python function that checks whether a year is a leap year.",
    "Give me five names for a bakery, as a numbered list.",
    "Who painted the Mona Lisa?",
    "Explain how a refrigerator works, step by step.",
    "Translate 'Where is the station?' into French.",
    "Write a limerick about a forgetful cat.",
    "What is 15% of 240?",
    "My friend has stopped answering my messages. What should I do?",
    "Tell me about the history of chess.",
    "Make this sound more polite: Send me the file now.",
    "Hi! How are you today?",
    "Compare tea and coffee in a small table.",
    "Write a long blog post about learning to swim as an adult.",
    "When did the Second World War end?",
    "Give me a recipe for lentil soup.",
    "Why is my Wi-Fi slow in the evening?",
    "Pretend that you are a ship's cook, and describe your morning.",
    "In one sentence, what is a black hole?",
    "Write a cover letter for a job in a bookshop.",
    "Is this review positive or negative? The food came cold, and nobody apologised.",
    "Tell me about Marie Curie.",
    "Write a SQL query that counts the orders of each customer.",
    "What are the pros and cons of working from home?",
    "How many legs does a spider have?",
    "Write a bedtime story about a snail who wants to travel.",
    "I have 20 minutes a day for exercise. Make me a plan for a week.",
    "Correct the grammar: Him and me goes to the market every days.",
    "What does the word 'ubiquitous' mean?",
    "Write a slogan for a bicycle repair shop.",
    "Explain the difference between a loan and a lease.",
    "What should I see on a first visit to Rome?",
    "Summarise the plot of Romeo and Juliet.",
    "Why do leaves change colour in autumn?",
    "Write a toast for my sister's wedding.",
    "If three pens cost 4.50, what do eight cost?",
    "How can I teach my dog to come when I call?",
    "Write an essay on whether homework should be abolished.",
    "Which is larger, the Moon or Mercury?",
    "What should I ask at the end of a job interview?",
    "Describe the taste of a mango to someone who has never had one.",
    "My program says 'index out of range'. What does that mean?",
    "Write a song about a rainy Sunday.",
    "Thanks, that was helpful.",
    "How do I start saving money on a small income?",
)

INSTRUCTIONS = (
    "Answer in French only.",
    "Use no more than 25 words.",
    "Put the whole answer inside double quotes.",
    "Mark at least three key phrases in markdown, like *this*.",
    "Reply in valid JSON, and nothing else.",
    "Keep it short, and add a P.S. at the end.",
    "WRITE ONLY IN CAPITAL LETTERS.",
    "Work in the words 'lantern' and 'Tuesday'.",
    "Be brief. Your last words must be: Hope that helps.",
    "Leave gaps for me to fill in, in square brackets, such as [name].",
    "Give exactly three bullet points.",
    "Use the word 'simple' four times or more.",
    "Do it in two sentences.",
    "Give it a title, and two sections with headings.",
    "Avoid the words 'very' and 'good'.",
    "Write it all in Italian.",
    "Offer two versions, with a line of dashes between them.",
    "Begin with the word 'Well'.",
    "Do not use a single comma.",
    "Sound like a pirate.",
    "Write at least 200 words.",
    "First say my request back to me, and then answer it.",
    "Use lower case throughout.",
    "Write three short paragraphs, and put *one phrase* of each in italics.",
    "Explain it as you would to a five-year-old.",
)
"""Heeding these is the first thing that a model loses. They go with any request."""
_PLAIN_SHARE = 0.25


def draw_prompts(count: int, random: np.random.Generator) -> list[str]:
    """Requests, most of them with an instruction. Each of either kind comes once before any comes again."""
    requests = np.resize(random.permutation(GENERAL_PROMPTS), count)
    plain = [""] * round(len(INSTRUCTIONS) * _PLAIN_SHARE / (1 - _PLAIN_SHARE))
    instructions = np.resize(random.permutation([*INSTRUCTIONS, *plain]), count)
    return [f"{request} {instruction}".strip() for request, instruction in zip(requests, instructions, strict=True)]
