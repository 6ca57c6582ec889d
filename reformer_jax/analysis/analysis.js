// The list of images of an error analysis. Only one page of them is ever in the document.
// Users' text enters it as text nodes alone.
(() => {
  const PAGE = 20;
  const $ = (id) => document.getElementById(id);
  const { systems, metrics, cutoff, colours, cards } = JSON.parse($("data").textContent);
  const rowButtons = [...document.querySelectorAll("[data-tag]")];
  let found = [], page = 0, terms = [], pictures = [];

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

  // What a stem must look like, and its singular and plural endings. So "planes" is no plural of "plan".
  const ENDINGS = [
    [/\p{L}{2}[^s\d]$|^[^aeiouy\d]{2}$/u, "", "s"],
    [/..[sxz]$|[cs]h$|...o$/, "", "es"],
    [/.[^aeiou]$/, "y", "ies"],
    [/(kni|wi|^li)$/, "fe", "ves"],
    [/(lea|loa|[aelo]l|scar|hoo|thie)$/, "f", "ves"],
    ...["man men", "child children", "person people", "foot feet", "tooth teeth", "goose geese", "mouse mice"].map(
      (pair) => [/^/, ...pair.split(" ")],
    ),
  ];

  function forms(typed) {
    const word = typed.toLowerCase(), all = [typed];
    for (const [shape, one, many] of ENDINGS) {
      for (const [from, to] of [[one, many], [many, one]]) {
        const stem = word.slice(0, word.length - from.length);
        if (word.endsWith(from) && shape.test(stem)) all.push(stem + to);
      }
    }
    return `(?:${all.map((form) => form.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")).join("|")})`;
  }

  // A word matches whole, as a singular or a plural. In a script without spaces it matches anywhere.
  function patterns(query) {
    return [...query.matchAll(/["“]([^"”]+)["”]?|[^\s"“]+/g)].map(([all, phrase]) => {
      const text = (phrase ?? all).trim().split(/\s+/).map(forms).join("\\s+");
      const unspaced = /[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}\p{sc=Laoo}\p{sc=Khmr}\p{sc=Mymr}]/u.test(text);
      return new RegExp(unspaced ? text : `(?<![\\p{L}\\p{N}])${text}(?![\\p{L}\\p{N}])`, "iu");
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

  function search(number = 0) {
    const [place, tag, metric] = ["place", "filter", "metric"].map((id) => $(id).value);
    const [order, system] = $("order").value.split("-");
    terms = patterns($("query").value);
    found = cards.filter((c) => (!tag || c.tags.includes(tag)) && terms.every((t) => t.test(searched(c, place))));
    for (const card of found) card.rank = rank(card, metric, order, Number(system));
    found.sort((a, b) => a.rank - b.rank);
    for (const button of rowButtons) button.setAttribute("aria-pressed", button.dataset.tag === tag);
    show(Math.max(0, Math.min(number, Math.ceil(found.length / PAGE) - 1)));
  }

  function show(number) {
    page = number;
    const start = page * PAGE, shown = found.slice(start, start + PAGE), count = (n) => n.toLocaleString("en");
    const total = `${count(found.length)} image${found.length > 1 ? "s" : ""}`;
    const range = `${count(start + 1)} to ${count(start + shown.length)} of ${total}`;
    $("count").textContent = shown.length ? `${range}.${means()}` : "No image matches. Words are matched whole.";
    pictures = shown.map((card) => new Picture(card));
    $("cards").replaceChildren(...pictures.map(drawCard));
    for (const picture of pictures) picture.hold(null);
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
      this.element = styled(make("div", "picture", photo, this.layer), { "--shape": this.shape });
      this.element.setAttribute("role", "img");
      this.element.setAttribute("aria-label", `${photo ? "Photograph with boxes" : "Boxes"}: ${this.labels.join(", ")}`);
    }

    colour(label) {
      if (!this.labels.includes(label)) this.labels.push(label);
      return { "--colour": colours[this.labels.indexOf(label) % colours.length] };
    }

    // All boxes, or the chosen ones, with an arrow between them if they have a predicate.
    draw(chosen, predicate) {
      const area = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1), at = (value) => `${value / 10}%`;
      const boxes = [...(chosen ?? this.card.boxes)].sort((a, b) => area(b) - area(a));
      const scale = 1000 / (this.element.clientWidth || 340), high = (17 * scale) / this.shape;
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

    // A button that shows these boxes alone while the pointer is on it, or it is held. A list is one Tab stop.
    button(number, chosen, predicate, ...content) {
      const button = Object.assign(make("button", "", ...content), { tabIndex: number ? -1 : 0 });
      button.draw = button.onpointerenter = () => this.draw(chosen, predicate);
      button.onpointerleave = () => this.hold(this.held);
      button.onclick = () => this.hold(button);
      button.onblur = () => this.hold(null);
      button.onfocus = () => {
        this.hold(button);
        if (button.matches(":focus-visible")) requestAnimationFrame(() => this.reveal(button));
      };
      return button;
    }

    hold(button) {
      this.held?.classList.remove("held");
      this.held = button;
      button?.classList.add("held");
      (button ?? this).draw();
    }

    // The browser scrolls to a focused button with no thought for the picture that the button changes.
    reveal(button) {
      const place = (element) => element.getBoundingClientRect();
      if (!this.element.isConnected) return;
      const top = place(document.querySelector("nav")).bottom;
      scrollBy(0, Math.max(0, place(this.element).bottom - innerHeight));
      scrollBy(0, Math.min(0, place(this.element).top - top));
      const isAbove = place(this.element.parentNode).right > place(button).left;
      if (isAbove) scrollBy(0, Math.min(0, place(button).top - place(this.element).bottom - 6));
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
      relations && make("div", "list relations", relations.length ? relations : make("small", "", "No relation was predicted.")),
    );
  }

  function drawTruth(card, picture) {
    const outcome = (value) => {
      if (typeof value === "number") return make("span", "good", `✓ rank ${value}`);
      return value === undefined ? make("span") : make("span", "bad", value ? `✗ “${value}”` : "✗ no pair");
    };
    // Those that have the chosen mistake are marked, and come first.
    const isChosen = (n) => card.relations[n][3].includes($("filter").value);
    const rows = [...card.relations.keys()].sort((a, b) => isChosen(b) - isChosen(a)).map((n, place) => {
      const cells = card.systems.map((answer) => outcome(answer.outcomes?.[n]));
      const row = picture.relation(place, card.boxes, card.relations[n], ...cells);
      row.classList.toggle("chosen", isChosen(n));
      return row;
    });
    const names = systems.map((name, n) => make("span", `system-${n}`, name));
    const header = make("div", "columns", make("h4", "", `True relations, and their fate in the top ${cutoff}`), names);
    return make("div", "list relations truth", header, rows);
  }

  function drawCard(picture) {
    const { card } = picture;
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
    return make("article", "", isPictured && make("div", "left", make("div", "frame", picture.element), make("div", "list labels", labels)), right);
  }

  // Controls.

  // The address holds the view, as in #images?query=dog&page=2, so that Back works and a view can be sent on.
  const controls = ["query", "place", "filter", "metric", "order"].map($);
  const defaults = controls.map((control) => control.value);
  let isTyping = false;

  function remember(section = "images", typed = false) {
    const changed = controls.filter((control, n) => control.value !== defaults[n]);
    const view = new URLSearchParams(changed.map((control) => [control.id, control.value]));
    if (page) view.set("page", page + 1);
    // The letters of one search are one step back.
    history[typed && isTyping ? "replaceState" : "pushState"](null, "", `#${section}?${view}`.replace(/\?$/, ""));
    isTyping = typed;
  }

  function recall() {
    const [section, address] = location.hash.slice(1).split("?"), view = new URLSearchParams(address);
    offer(view.get("filter"));
    controls.forEach((control, n) => {
      control.value = view.get(control.id) ?? defaults[n];
      if (control.selectedIndex === -1) control.value = defaults[n];
    });
    isTyping = false;
    search(parseInt(view.get("page")) - 1 || 0);
    return section;
  }

  function offer(tag) {
    const isNew = ![...$("filter").options].some((option) => option.value === tag);
    if (isNew && rowButtons.some((button) => button.dataset.tag === tag)) $("filter").add(new Option(tag, tag));
  }

  function goTo(section) {
    remember(section);
    $(section).scrollIntoView();
    $(section).querySelector("h2").focus({ preventScroll: true });
  }

  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      goTo(link.hash.slice(1));
    };
  }
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    $(id).onclick = () => {
      show(page + step);
      goTo("images");
    };
  }
  for (const button of rowButtons) {
    button.onclick = () => {
      offer(button.dataset.tag);
      $("filter").value = button.dataset.tag;
      $("query").value = "";
      search();
      goTo("images");
    };
  }
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Escape") for (const picture of pictures) picture.hold(null);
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
  form.oninput = (event) => {
    search();
    remember("images", event.target === $("query"));
  };
  form.onsubmit = (event) => event.preventDefault();
  addEventListener("popstate", recall);
  addEventListener("resize", () => pictures.forEach((picture) => picture.hold(picture.held)));
  $(recall())?.scrollIntoView();
})();
