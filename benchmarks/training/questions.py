"""Seeded templated prompts about code, maths and everyday topics."""

from __future__ import annotations

import random


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


TASKS = _split("""
    reverses a string, reverses a list, adds two numbers, multiplies two numbers, sorts a list,
    checks if a number is prime, checks if a number is even, checks if a string is a palindrome,
    returns the factorial of a number, returns the nth Fibonacci number, sums a list of numbers,
    finds the largest number in a list, finds the smallest number in a list, flattens a list,
    counts the vowels in a string, counts the words in a sentence, merges two sorted lists,
    removes duplicates from a list, computes the average of a list, performs binary search,
    converts Celsius to Fahrenheit, finds the greatest common divisor of two numbers,
    reads a file line by line, returns the square of a number, returns the length of a string,
    keeps the even numbers of a list, checks if two words are anagrams, merges two dictionaries,
    converts a string to uppercase, computes the area of a circle, swaps two variables,
    counts how often each item appears in a list, prints the numbers from 1 to 10,
    checks if a year is a leap year, sums the digits of a number, implements bubble sort,
    finds the second largest element of a list, transposes a matrix, joins a list of strings,
    finds the longest word in a sentence, raises a number to a power, parses a JSON string""")
CONCEPTS = _split("""
    a for loop, a while loop, a dictionary, a list comprehension, a class, recursion, a stack,
    a queue, a linked list, a tuple, a set, a generator, a decorator, an exception, a hash table""")
TOPICS = _split("""
    photosynthesis, gravity, the water cycle, machine learning, democracy, the internet, inflation,
    climate change, the solar system, electricity, evolution, DNA, a black hole, a vaccine, a CPU,
    a volcano, a rainbow, the immune system, a database, an algorithm, renewable energy, an atom,
    the French Revolution, the Roman Empire, an earthquake, a computer virus, the greenhouse effect,
    a neural network, supply and demand, the Pythagorean theorem, a prime number, a derivative""")
GOALS = _split("""
    sleep better, stay healthy, save money, learn a new language, study for an exam, make tea,
    prepare for a job interview, write a good essay, reduce stress, start running, cook pasta,
    manage my time, learn to code, plan a trip, stay focused, bake bread, speak in public""")
PLACES = _split("France, Japan, Italy, Canada, Brazil, Egypt, India, Spain, Germany, Australia")
PAIRS = _split("""
    a list and a tuple, a cat and a dog, weather and climate, a virus and a bacterium, TCP and UDP,
    Python and Java, a star and a planet, speed and velocity, RAM and storage, mean and median""")
WHY = _split("""
    is the sky blue, do we have seasons, do leaves change color, is the ocean salty, do we dream,
    does ice float, is exercise important, do birds migrate, is sleep important, do we need water
    """)
NAMES = _split("Tom, Anna, Sam, Maria, John, Lily, Ben, Sara, A farmer, A teacher, A shop")
THINGS = _split("apples, books, pencils, marbles, oranges, cookies, eggs, coins, stickers")

CODE = [
    "Write a Python function that {task}.",
    "Write a function in Python that {task}.",
    "Write a short Python program that {task}.",
    "Give me Python code that {task}.",
    "Can you write a function that {task}?",
    "Implement a Python function that {task}, with a docstring.",
    "I need a Python function which {task}.",
    "Write a JavaScript function that {task}.",
    "Show how to use {concept} in Python.",
]
MATHS = [
    "What is {big} + {other}? Show your steps.",
    "What is {big} times {small}?",
    "Calculate {big} minus {small} step by step.",
    "What is {product} divided by {small}?",
    "Solve for x: {small}x + {digit} = {big}.",
    "Solve the equation {digit}x - {small} = {other} step by step.",
    "What is {tens}% of {product}?",
    "{name} has {big} {things} and gives away {small}. How many are left?",
    "{name} has {small} boxes with {digit} {things} each. How many {things} are there in total?",
    "{name} buys {digit} {things} at ${small} each. What is the total cost?",
    "A train travels {product} km in {digit} hours. What is its average speed?",
    "A car drives at {tens} miles per hour for {digit} hours. How far does it go?",
    "Find the area of a rectangle with length {small} and width {digit}.",
    "What is the perimeter of a square with side {small} cm?",
    "What is the area of a circle with radius {digit}?",
    "What is the sum of the first {small} positive integers?",
    "Find the average of {big}, {other} and {small}.",
    "What is the derivative of x^{digit} + {small}x?",
    "Is {big} a prime number? Explain.",
]
CHAT = [
    "What is {topic}?",
    "Explain {topic} in simple terms.",
    "Tell me about {topic}.",
    "Describe {topic} in a few sentences.",
    "How can I {goal}?",
    "Give me three tips to {goal}.",
    "What is the best way to {goal}?",
    "What should I see in {place}?",
    "What is the capital of {place}, and what is it known for?",
    "What is the difference between {pair}?",
    "Why {why}?",
    "Write a short email asking a friend how to {goal}.",
    "Write a short story about {things}.",
]
OPENINGS = [
    "{name} went to {place} to learn about {topic}, and",
    "In {place}, {topic} is often used to",
    "If you want to {goal} in {place}, you should",
    "{name} wanted to {goal}, but the {things} were",
]


def questions(count: int) -> list[str]:
    return _distinct(count, [CODE, CODE, MATHS, CHAT, CHAT])


def openings(count: int) -> list[str]:
    """For a model without a chat template, which answers a question with blank lines."""
    return _distinct(count, [OPENINGS])


def _distinct(count: int, kinds: list[list[str]]) -> list[str]:
    """In a fixed order, so that a longer list starts with a shorter one."""
    rng = random.Random(0)
    found: dict[str, None] = {}
    while len(found) < count:
        found[_fill(rng.choice(rng.choice(kinds)), rng)] = None
    return list(found)


def _fill(template: str, rng: random.Random) -> str:
    small = rng.randint(3, 20)
    return template.format(
        task=rng.choice(TASKS),
        concept=rng.choice(CONCEPTS),
        topic=rng.choice(TOPICS),
        goal=rng.choice(GOALS),
        place=rng.choice(PLACES),
        pair=rng.choice(PAIRS),
        why=rng.choice(WHY),
        name=rng.choice(NAMES),
        things=rng.choice(THINGS),
        small=small,
        digit=rng.randint(2, 9),
        big=rng.randint(21, 99),
        other=rng.randint(11, 99),
        tens=10 * rng.randint(1, 9),
        product=small * rng.randint(4, 20),
    )
