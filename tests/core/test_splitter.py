"""All cases here and in the fixture are model-labelled."""

import json
import random
import sys
from pathlib import Path

import pytest

from omni_duplex.core.splitter import MAX_UNIT_CHARACTERS, TextSplitter, has_speech

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

FIXTURE = Path(__file__).parents[1] / "fixtures" / "splitter-cases.jsonl"

# "¦" marks each cut.
SENTENCES = """
hello there. ¦how are you? ¦fine
I can't. ¦You don't. ¦It's John's. ¦Fine.
Look at the sun. ¦We sat. ¦It took 5 ms. ¦Good.
Prof. Lee met Mrs. Kim and Sgt. Pepper. ¦They left.
It is cheap, i.e. Tom can pay. ¦It was Ali vs. Frazier.
We sell pens, paper, etc. ¦Prices are low.
He moved to the U.S. ¦It was hard.
The U.K. Parliament and the U.N. met. ¦Nothing changed.
She has a Ph.D. in physics. ¦He has an M.Sc. too.
Acme Inc. makes anvils. ¦He works for Acme Inc. ¦She does not.
Martin Luther King Jr. Day is near. ¦We live on Main St. ¦It is quiet.
See No. 5 and vol. 2, pp. 10-12. ¦No. ¦I refuse.
Smith et al. (2020) agree. ¦Mt. Everest is approx. 8,849 m high.
Add 2 tbsp. of oil and 8 oz. flour. ¦Stir.
We close at 5 p.m. ¦Bring snacks.
We open at 9 a.m. Monday and close at 5 P.M. EST. ¦Come by.
We need a plan B. ¦Nobody has one.
Take vitamin C. ¦Oranges have it.
So do I. ¦Let us go.
Solve for x. ¦Divide by two.
George W. Bush met J.K. Rowling and T. A. Edison. ¦Really.
A. A. Milne wrote it. ¦É. Zola did not.
А. С. Пушкин жил на ул. Мойки, т.е. в центре. ¦Это так.
So am I. ¦Bob is not. ¦It is 20°C. ¦Snow melts at AT&T. ¦Odd.
We are in San Jose, CA. ¦It runs on 5 V. ¦That is Roe v. Wade.
Ask the prof. ¦He lives on Elm Dr. ¦It is near Dr. Who.
Hmm. ¦Interesting. ¦Go to bldg. 4, about 2 km. from here.
Step 1. Open it.⏎¦Step 2. Close it.
Dr. med. Weber wohnt u. U. in der Goethestr. 5. ¦Er zahlt 3,50 €. ¦Gut.
Llega a las 5 p. m. a EE. UU. con Ud. y D. José. ¦Bien.
Prenez un fruit, p. ex. une pomme, cf. p. 12. ¦MM. Roy et J.-P. Sartre sont là.
Run this:⏎¦```python⏎¦print("a.b")⏎¦```⏎Done.
Version 2.0.0-rc.1 is out. ¦It costs £5.99. ¦Mail a.b@c.org! ¦Thanks.
That was fun! ¦😀 Again? ¦Good job 🎉! ¦Yes.
I am 25. ¦Nice to meet you.
It rose 3.5%. ¦Then it fell to .5 again. ¦50 people left.
It ended in 1999. ¦2000 was calm.
How many? ¦42. ¦That is all.
The host is 192.168.0.1. ¦Ping it.
Use .NET or Node.js. ¦Both work.
Edit config.yaml. ¦Go to example.co.uk/a?b=1&c=2. ¦Done.
Steps: 1. Open it. ¦2. Close it. ¦3. Leave.
Do this:⏎¦  1. Mix⏎¦  a. Slowly⏎¦IV. Bake⏎¦25. Eat⏎¦2.1. Rest
**1. Mix** it.⏎¦### 2. Bake⏎¦- **3.** Eat
First line\r⏎¦Second line.\r⏎\r⏎¦Third
Title⏎¦---⏎Body text.
*Really.* ¦_Yes._ ¦~~No.~~ ¦Fine.
Write `a ? b : c` there. ¦See [the docs](https://a.b/c.html). ¦Good.
It is known.[1] ¦Others agree.
Great!🎉 ¦See you. ¦👍 Bye.
... well, maybe. ¦!!! Yes.
Well… maybe not… ¦Who knows?
Hmm . . . maybe. ¦Fine.
• 1. Eat well. ¦• 2. Sleep ¦• 3. Walk
◦12. Mix⏎¦◦13. Bake
1.) Open the box ¦2.) Take it out. ¦3.) Plug it in
1) Wash ¦2) Dry (see note 3) well ¦3) Fold
a. Red wine ¦b. White wine ¦c. Water
1. Turn the dial to 2. ¦Then wait.
Jane and co. went home. ¦We stayed to the end. ¦Nobody left.
it is the end. ¦see you
He joined Yahoo! in May. ¦She won Jeopardy! ¦We cheered.
She wrote, “It is over. . . .” ¦We agreed.
It says "the court [...] agreed [...]" (page 4). ¦Good.
Factura N°. 118 del Excmo. Ayuntamiento, del 3 de dic. 2020. ¦Bien. ¦Vamos.
Chiamo l'Ing. Bianchi e l'Avv. Rossi. ¦Poi esco.
Er besucht die ehem. kath. Kirche. ¦Sie ist alt.
Voir la réf. 12 du dict. médical. ¦Merci.
Мы живём в кв. 12 с окт. прошлого года. ¦Заходите.
我读了《你好！世界》这本书。¦很好。
Wait...what? ¦Nothing.
He said, "Stop. ¦Come here." ¦Then he left.
'Go away!' she cried. ¦'Why?' ¦Nobody knew.
She said, "He shouted 'Run!'" ¦We ran.
It works (really!) on all of them. ¦It does (I checked). ¦Try it.
«Кто там?» — спросил он. ¦Тишина.
« Tu viens ? » demanda-t-il. ¦« Oui. ¦J'arrive ! » ¦Mme. Roy sourit.
»Komm her!« ¦Er kam. ¦„Wirklich?“, fragte sie.
Im 19. Jahrhundert kam der 2. Zug, d. h. Peter fuhr. ¦Das war 1850. ¦Dann nichts.
Montag, 1. Mai, ca. 20 Leute, Nr. 7 usw. ¦Mehr nicht.
El Sr. López y la Dra. Ruiz viven en EE.UU. desde ayer. ¦¿Y tú?
他走了。¦“你好。”¦她说。
他说："走吧。¦快点。"¦大家走了。¦"好。"
**注意。**¦请看。¦**重要**的事。
「行きます。」と彼は言った。¦『はい！』¦終わり。
我想……¦还是算了。¦圆周率是３．１４。
你好!¦今天怎么样?¦很好.¦打开文件.txt吧。
네. ¦알겠습니다. ¦"가자." 라고 말했다.
डॉ. शर्मा आए।¦वे बैठे | ¦ठीक है।
আমি ভাত খাই। ¦তুমি কি খাও?
وصل د. أحمد. ¦هل رأيته؟! ¦نعم.
Բարև: ¦Ինչպե՞ս ես։
ሰላም፡ነው፡፡ ¦ደህና፡ነኝ።
Τι κάνεις; ¦Καλά.
မင်္ဂလာပါ။ ¦နေကောင်းလား။
"""
CLAUSES = """
Pens, ¦paper, ¦etc., ¦are here; ¦take some.
On May 5, 2020, ¦we paid 1,00,000 rupees.
Count 1, ¦2, ¦3.
Note: it is 10:30, ¦so hurry.
Call f(a,b), ¦then stop.
"Well," ¦he said, ¦"no."
« Bonjour, » ¦dit-il ; ¦puis il partit.
今日は、¦会議があります。
他说：你好,¦价格是1，000元。
السعر ١٬٠٠٠ دينار،¦وهذا كثير.
ሻይ፣ ¦ቡና፡እንፈልጋለን።
, , well, ¦yes
"""


def marked(cases, granularity):
    for line in cases.strip().split("\n"):
        pieces = line.replace("⏎", "\n").split("¦")
        yield "".join(pieces), granularity, [piece.strip() for piece in pieces]


CASES = [
    *(
        (case["text"], case["granularity"], case["units"])
        for case in map(json.loads, FIXTURE.read_text(encoding="utf-8").splitlines())
    ),
    *marked(SENTENCES, "sentence"),
    *marked(CLAUSES, "clause"),
]


def split(chunks, granularity="sentence"):
    splitter = TextSplitter(granularity)
    return [unit for chunk in chunks for unit in splitter.feed(chunk)] + splitter.flush()


@pytest.mark.parametrize(("text", "granularity", "units"), CASES)
def test_cases_whole_and_by_character(text, granularity, units):
    assert split([text], granularity) == units
    assert split(text, granularity) == units


@pytest.mark.parametrize(
    ("held", "release"),
    [
        ("One moment.", " "),
        ("Really?!", " "),
        ("**Stop.**", " "),
        ("A heading", "\n"),
        ("你好。", "再"),
        ("It opened in 1932. ", "C"),
        ("It is 42. ", "T"),
        ("Let me think... ", "T"),
        ('He said "Hello." ', "T"),
    ],
)
def test_a_unit_is_released_by_the_first_character_that_settles_it(held, release):
    splitter = TextSplitter("sentence")
    assert splitter.feed(held) == []
    assert splitter.feed(release) == [held.strip()]


def test_none_makes_one_unit_and_flush_starts_afresh():
    splitter = TextSplitter("none")
    assert splitter.feed(" One. Two. " * 100) == []
    assert splitter.flush() == [(" One. Two. " * 100).strip()]
    assert splitter.flush() == []


@pytest.mark.parametrize("granularity", ["none", "sentence", "clause"])
@pytest.mark.parametrize("text", ["", " \n", "...", "🎉 ℹ️", "**"])
def test_nothing_to_speak_makes_no_unit(text, granularity):
    assert split([text], granularity) == []


def test_a_silent_tail_and_a_byte_order_mark_are_dropped():
    assert split(["\ufeff1. Well done! 🎉"]) == ["1. Well done!"]


def test_endless_text_is_cut_at_a_pause_then_a_space_then_a_letter():
    assert split(["word " * 80 + "pause, " + "word " * 80])[0].endswith("pause,")
    assert {word for unit in split(["seventy " * 500]) for word in unit.split()} == {"seventy"}
    assert [len(unit) for unit in split(["字" * 1100])] == [500, 500, 100]
    assert all(unit[0] != "\u0301" for unit in split(["x" + "e\u0301" * 1000]))


def test_units_ignore_chunking_and_lose_nothing():
    chance = random.Random(0)
    words = [word for text, _, _ in CASES for word in text.split()]
    odd = [*".,!?…。，;:\"'“”«»()[]*`\n\r   1AIa字と🎉", "." * 70, " " * 70, "x" * 300, ")" * 70]
    for _ in range(1500):
        spacer = chance.choice(["", " "])
        pieces = [chance.choice(chance.choice([words, odd])) for _ in range(chance.randint(1, 30))]
        text = spacer.join(pieces) + " end"
        granularity = chance.choice(["sentence", "clause"])
        cuts = sorted(chance.choices(range(len(text)), k=chance.choice([3, len(text)])))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        units = split([text], granularity)
        assert split(chunks, granularity) == units, text
        assert "".join("".join(units).split()) == "".join(text.split())
        assert all(len(unit) <= MAX_UNIT_CHARACTERS for unit in units)
        assert all(map(has_speech, units)), text


def operations(chunks):
    """Calls made, characters searched for marks, and the most characters held between feeds."""
    splitter = TextSplitter("clause")
    stops = splitter._stops
    counts = {"calls": 0, "searched": 0, "held": 0}

    class CountingStops:
        def search(self, text, start, end):
            found = stops.search(text, start, end)
            counts["searched"] += (found.end() if found else min(end, len(text))) - start
            return found

    def count_call(*_):
        counts["calls"] += 1

    splitter._stops = CountingStops()
    sys.setprofile(count_call)
    try:
        for chunk in chunks:
            splitter.feed(chunk)
            counts["held"] = max(counts["held"], len(splitter._text))
    finally:
        sys.setprofile(None)
    return counts


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda size: ["a." * size], 64 * 1024),
        (lambda size: ["."] * size, 20_000),
        (lambda size: ["word "] * size, 20_000),
        (lambda size: ["In 1932.", *[" "] * size], 20_000),
        (lambda size: ['A. ("1, ' * size], 4_000),
    ],
    ids=["a.a.a.", "full stops", "words", "spaces", "doubtful marks"],
)
def test_work_is_linear_and_little_is_held(make, size):
    quarter, whole = operations(make(size // 4)), operations(make(size))
    assert whole["calls"] <= 4.2 * quarter["calls"]
    assert whole["searched"] <= 3 * sum(map(len, make(size)))
    assert whole["held"] <= MAX_UNIT_CHARACTERS + 128
