// The list of images of an error analysis. Only one page of them is ever in the document.
// Users' text enters it as text nodes alone.
(() => {
  const PAGE = 20, PICTURE = 340, TALLEST = 1.15;
  const $ = (id) => document.getElementById(id);
  const { systems, metrics, cutoff, colours, cards } = JSON.parse($("data").textContent);
  let found = [], page = 0, terms = [];

  function make(tag, className, ...children) {
    const element = document.createElement(tag);
    if (className) element.className = className;
    element.append(...children.flat().filter((child) => child || child === 0));
    return element;
  }

  function styled(element, style) {
    for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
    return element;
  }

  // Searching and sorting.

  // A word matches whole, or with a plural ending. In a script without spaces it matches anywhere.
  function patterns(query) {
    return [...query.matchAll(/["“]([^"”]+)["”]?|[^\s"“]+/g)].map(([all, phrase]) => {
      const text = (phrase ?? all).trim().replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/\s+/g, "\\s+");
      const unspaced = /[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}\p{sc=Laoo}\p{sc=Khmr}\p{sc=Mymr}]/u.test(text);
      return new RegExp(unspaced ? text : `(?<![\\p{L}\\p{N}])${text}(?:e?s)?(?![\\p{L}\\p{N}])`, "iu");
    });
  }

  const triplets = ({ boxes, relations = [] }) => relations.map(([s, p, o]) => `${boxes[s][4]} ${p} ${boxes[o][4]}`);

  function searched(card, place) {
    if (!card.texts) {
      const truth = [...card.references, ...card.boxes.map((box) => box[4]), ...triplets(card)].join(" | ");
      const answers = card.systems.map((answer) => [answer.caption?.join(""), ...triplets(answer)].join(" | "));
      card.texts = { ...answers, truth, all: [card.id, truth, ...answers].join(" | ") };
    }
    return card.texts[place];
  }

  // Lowest first. Null, for an image without this score, comes last.
  function rank(card, metric, order, system) {
    const [own, other] = [system, 1 - system].map((n) => card.systems[n]?.scores[metric] ?? null);
    if (order === "file") return 0;
    if (own === null || (order === "lead" && other === null)) return Number.MAX_VALUE;
    return { low: own, high: -own, lead: other - own }[order];
  }

  function search() {
    const [place, tag, metric] = ["place", "filter", "metric"].map((id) => $(id).value);
    const [order, system] = $("order").value.split("-");
    terms = patterns($("query").value);
    found = cards.filter((c) => (!tag || c.tags.includes(tag)) && terms.every((t) => t.test(searched(c, place))));
    for (const card of found) card.rank = rank(card, metric, order, Number(system));
    found.sort((a, b) => a.rank - b.rank);
    show(0);
  }

  function show(number) {
    page = number;
    const start = page * PAGE, shown = found.slice(start, start + PAGE), count = (n) => n.toLocaleString("en");
    const total = `${count(found.length)} image${found.length > 1 ? "s" : ""}`;
    const range = `${count(start + 1)} to ${count(start + shown.length)} of ${total}`;
    $("count").textContent = shown.length ? `${range}.${means()}` : "No image matches. Words are matched whole.";
    $("cards").replaceChildren(...shown.map(drawCard));
    $("previous").disabled = page === 0;
    $("next").disabled = start + PAGE >= found.length;
  }

  function means() {
    const metric = $("metric").value;
    const parts = systems.flatMap((name, n) => {
      const scores = found.map((card) => card.systems[n].scores[metric]).filter((score) => score !== null);
      const mean = (scores.reduce((sum, score) => sum + score, 0) / scores.length).toFixed(1);
      return scores.length ? [systems.length > 1 ? `${mean} for ${name}` : mean] : [];
    });
    return parts.length ? ` Their mean ${metrics[metric]} is ${parts.join(" and ")}.` : "";
  }

  // Drawing.

  function highlighted(text) {
    if (!terms.length) return [text];
    const any = new RegExp(`(${terms.map((term) => term.source).join("|")})`, "iu");
    return text.split(any).map((part, n) => (n % 2 ? make("mark", "", part) : part));
  }

  function sentence(tag, className, parts) {
    return Object.assign(make(tag, className, parts), { dir: "auto" });
  }

  class Picture {
    constructor(card) {
      const [width, height] = card.size;
      this.card = card;
      this.shape = Math.min(Math.max(height / width, 0.2), 5);
      this.labels = [...new Set(card.boxes.map((box) => box[4]))];
      this.layer = make("div");
      const photo = "photo" in card && Object.assign(make("img"), { src: $(`photo-${card.photo}`).text, alt: "" });
      const style = { "aspect-ratio": 1 / this.shape, width: `${100 * Math.min(1, TALLEST / this.shape)}%` };
      this.element = styled(make("div", "picture", photo, this.layer), style);
      this.element.setAttribute("role", "img");
      this.element.setAttribute("aria-label", `${photo ? "Photograph with boxes" : "Boxes"}: ${this.labels.join(", ")}`);
      this.draw();
    }

    colour(label) {
      if (!this.labels.includes(label)) this.labels.push(label);
      return { "--colour": colours[this.labels.indexOf(label) % colours.length] };
    }

    // All boxes, or the chosen ones, with an arrow between them if they have a predicate.
    draw(chosen, predicate) {
      const area = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1), at = (value) => `${value / 10}%`;
      const boxes = [...(chosen ?? this.card.boxes)].sort((a, b) => area(b) - area(a));
      const scale = 1000 / (PICTURE * Math.min(1, TALLEST / this.shape)), high = (17 * scale) / this.shape;
      const outlines = [], tags = [], taken = [], named = new Set();
      for (const [x1, y1, x2, y2, label, name] of boxes) {
        const place = { left: at(x1), top: at(y1), width: at(x2 - x1), height: at(y2 - y1) };
        outlines.push(styled(make("div", "box"), { ...place, ...this.colour(label) }));
        const text = chosen ? name : label, wide = Math.min((8 + 6.5 * text.length) * scale, 600);
        const x = Math.min(x1, 1000 - wide);
        const isFree = (y) => !taken.some(([a, b, w]) => a < x + wide && x < a + w && Math.abs(b - y) < high);
        const y = [y1 - high, y1, y2, y2 - high].find((y) => y >= 0 && y <= 1000 - high && isFree(y));
        if (y === undefined || named.has(text)) continue;
        named.add(text);
        taken.push([x, y, wide]);
        tags.push(styled(make("div", "tag", text), { left: at(x), top: at(y), ...this.colour(label) }));
      }
      this.layer.replaceChildren(...outlines, ...tags, ...(predicate ? this.arrow(chosen, predicate) : []));
    }

    arrow(ends, predicate) {
      const [[x1, y1], [x2, y2]] = ends.map(([a, b, c, d]) => [(a + c) / 2, ((b + d) / 2) * this.shape]);
      const angle = Math.atan2(y2 - y1, x2 - x1);
      const barb = (turn) => `${x2 - 34 * Math.cos(angle + turn)} ${y2 - 34 * Math.sin(angle + turn)}`;
      const d = `M${x1} ${y1}L${x2} ${y2}M${barb(0.5)}L${x2} ${y2}L${barb(-0.5)}`;
      const shape = (tag, attributes) => {
        const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
        for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
        return element;
      };
      const svg = shape("svg", { viewBox: `0 0 1000 ${1000 * this.shape}`, fill: "none", "stroke-linecap": "round" });
      svg.append(shape("path", { d, stroke: "#fff", "stroke-width": 14 }));
      svg.append(shape("path", { d, stroke: "currentColor", "stroke-width": 7 }));
      const within = (value) => `${Math.min(Math.max(value / 20, 12), 88)}%`;
      const middle = { left: within(x1 + x2), top: within((y1 + y2) / this.shape) };
      // Beside the arrow, where it hides none of it.
      const isSteep = Math.abs(y2 - y1) > Math.abs(x2 - x1), aside = x1 + x2 > 1000 ? "calc(-100% - 12px)" : "12px";
      middle.transform = isSteep ? `translate(${aside}, -50%)` : "translate(-50%, -150%)";
      return [svg, styled(make("div", "tag predicate", predicate), middle)];
    }

    // A button that shows these boxes alone while the pointer or the keyboard is on it. A list is one Tab stop.
    button(number, chosen, predicate, ...content) {
      const button = Object.assign(make("button", "", ...content), { tabIndex: number ? -1 : 0 });
      button.onpointerenter = button.onfocus = button.onclick = () => this.draw(chosen, predicate);
      button.onpointerleave = button.onblur = () => document.activeElement === button || this.draw();
      return button;
    }

    relation(number, boxes, [subject, predicate, object], ...cells) {
      const node = (box) => styled(make("span", "node", highlighted(boxes[box][5])), this.colour(boxes[box][4]));
      const text = make("span", "", node(subject), " → ", highlighted(predicate), " → ", node(object));
      return this.button(number, [boxes[subject], boxes[object]], predicate, text, ...cells);
    }
  }

  function drawAnswer(answer, system, picture) {
    const invented = (part) => Object.assign(make("span", "invented", highlighted(part)), { title: "Invented" });
    const words = answer.caption?.flatMap((part, n) => (n % 2 ? invented(part) : highlighted(part)));
    const scores = answer.scores.map((score, n) =>
      score === null ? null : make("span", n == $("metric").value && "sorted", `${metrics[n]} ${score.toFixed(1)}`),
    );
    const relations = answer.relations?.map((relation, n) => {
      const [, , , chance, isTrue] = relation;
      const cells = [isTrue && make("small", "good", "✓ true"), make("small", "", chance?.toFixed(2))];
      return picture.relation(n, answer.boxes, relation, ...cells);
    });
    return make(
      "div",
      `answer system-${system}`,
      systems.length > 1 && make("h4", "", systems[system]),
      words && sentence("p", "caption", answer.caption.join("") ? words : "(empty)"),
      make("p", "scores", scores),
      relations && make("div", "list relations", relations),
    );
  }

  function drawTruth(card, picture) {
    const outcome = (value) => {
      if (typeof value === "number") return make("span", "good", `✓ rank ${value}`);
      return value === undefined ? make("span") : make("span", "bad", value ? `✗ “${value}”` : "✗ no pair");
    };
    const rows = card.relations.map((relation, n) =>
      picture.relation(n, card.boxes, relation, ...card.systems.map((answer) => outcome(answer.outcomes?.[n]))),
    );
    const names = systems.map((name, n) => make("span", `system-${n}`, name));
    const header = make("div", "columns", make("h4", "", `True relations, and their fate in the top ${cutoff}`), names);
    return make("div", "list relations truth", header, rows);
  }

  function drawCard(card) {
    const picture = new Picture(card);
    const labels = picture.labels.map((label, n) => {
      const boxes = card.boxes.filter((box) => box[4] === label);
      const name = styled(make("span", "node", highlighted(label)), picture.colour(label));
      return picture.button(n, boxes, null, name, boxes.length > 1 && ` ×${boxes.length}`);
    });
    const references = card.references.map((text) => sentence("li", "", highlighted(text)));
    const right = make(
      "div",
      "right",
      make("h3", "", "Image ", highlighted(card.id)),
      make("div", "answers", card.systems.map((answer, n) => drawAnswer(answer, n, picture))),
      references.length > 0 && [make("h4", "", "References"), make("ul", "", references)],
      card.relations.length > 0 && drawTruth(card, picture),
    );
    const isPictured = card.boxes.length > 0 || "photo" in card;
    return make("article", "", isPictured && make("div", "left", picture.element, make("div", "list labels", labels)), right);
  }

  // Controls.

  function toTop() {
    $("images").scrollIntoView();
    $("images").querySelector("h2").focus({ preventScroll: true });
  }

  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    $(id).onclick = () => {
      show(page + step);
      toTop();
    };
  }
  for (const button of document.querySelectorAll("[data-tag]")) {
    button.onclick = () => {
      const { tag } = button.dataset;
      if (![...$("filter").options].some((option) => option.value === tag)) $("filter").add(new Option(tag, tag));
      $("filter").value = tag;
      $("query").value = "";
      search();
      toTop();
    };
  }
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    const buttons = [...(event.target.closest(".list, tbody")?.querySelectorAll("button") ?? [])];
    const isSearch = event.key === "/" && event.target !== $("query");
    const next = isSearch ? $("query") : buttons[buttons.indexOf(event.target) + step];
    if (next) {
      event.preventDefault();
      next.focus();
    }
  });
  // Not every browser lets the keyboard reach what scrolls.
  for (const scroller of document.querySelectorAll(".scroller")) {
    if (scroller.scrollHeight > scroller.clientHeight || scroller.scrollWidth > scroller.clientWidth) scroller.tabIndex = 0;
  }
  const form = document.querySelector("form");
  form.oninput = search;
  form.onsubmit = (event) => event.preventDefault();
  search();
})();
