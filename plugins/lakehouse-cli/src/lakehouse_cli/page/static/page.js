// Fetches the page with the token, and keeps it current. The server escapes all text in it.
"use strict";

const POLL_MS = { running: 1000, idle: 4000 };
const MAX_AGE_SECONDS = 15; // of what the server has read from the lakehouse
const TIMEOUT_MS = 60000;
const ACTION_NOTICE_MS = 8000;
const EXPIRED = "That link has expired. Ask whoever set up this page for the current one.";
const WRONG = "That token is not the right one.";

const element = (selector) => document.querySelector(selector);
const problems = new Map();
const filters = { table: "", result: "", page: 0 };
// The accepted token is only in localStorage, which all tabs share. So a tab cannot outlive a sign-out.
let candidate = null; // a token that the server has yet to accept, and what to say if it does not
let refused = null;
let isFirstRead = true;
let lastRefresh = 0;
let timer = null;

function currentToken() {
  const token = candidate?.token ?? localStorage.getItem("token");
  return token === refused && !candidate ? null : token;
}

function notify(topic, text) {
  if (text) problems.set(topic, text);
  else problems.delete(topic);
  element("#notice").textContent = [...new Set(problems.values())].join(" ");
  element("#notice").hidden = !problems.size;
}

function showSignedIn(isSignedIn) {
  element("main").hidden = element("#sign-out").hidden = !isSignedIn;
  element("#sign-in").hidden = isSignedIn;
  if (isSignedIn) return;
  notify("server", null);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const part of [element("main"), element("#run")]) part.replaceChildren();
}

function refuse(token) {
  notify("token", candidate?.refusal ?? EXPIRED);
  if (candidate) candidate = null;
  else refused = token;
  refresh();
}

// The answer's text, or null once the notice says why there is none.
async function ask(topic, path, method = "GET") {
  const token = currentToken();
  if (!token) return showSignedIn(false) ?? null;
  if (!/^[!-~]+$/.test(token)) return refuse(token) ?? null;
  try {
    const options = { method, headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(path, options);
    const text = await response.text();
    if (token !== currentToken()) return null;
    if (response.status === 401) return refuse(token) ?? null;
    if (candidate && response.ok) {
      localStorage.setItem("token", token);
      candidate = refused = null;
    }
    const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain"); // and not a proxy's error page
    if (!response.ok && !isOurs) throw new Error(response.statusText);
    notify(topic, response.ok ? null : text);
    return response.ok ? text : null;
  } catch {
    notify("server", "The server does not answer, so this page may be out of date.");
    return null;
  }
}

// Changes only what differs, so that focus, selected text and open details stay, and no click is lost.
function update(parent, wanted) {
  const nodes = [...wanted.childNodes];
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
  nodes.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeType !== Node.ELEMENT_NODE) old.nodeValue = node.nodeValue;
    else {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      update(old, node);
    }
  });
}

function place(markup, parent) {
  update(parent, Object.assign(document.createElement("template"), { innerHTML: markup }).content);
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const own = ++lastRefresh;
  const query = new URLSearchParams({ ...filters, max_age: isFirstRead ? 0 : MAX_AGE_SECONDS });
  const markup = await ask("server", `./?${query}`);
  if (own !== lastRefresh) return; // a later request has newer filters
  if (markup !== null) {
    isFirstRead = false;
    notify("token", null);
    showSignedIn(true);
    place(markup, element("main"));
    for (const select of document.querySelectorAll("[data-filter]")) {
      if (select.value !== filters[select.dataset.filter]) select.value = filters[select.dataset.filter];
    }
  }
  timer = setTimeout(refresh, element('.job[data-state="running"]') ? POLL_MS.running : POLL_MS.idle);
}

async function act(path, method) {
  const text = await ask("action", path, method);
  setTimeout(() => notify("action", null), ACTION_NOTICE_MS);
  return text;
}

async function post(button, job, path) {
  button.disabled = true;
  await act(`jobs/${encodeURIComponent(job)}/${path}`, "POST");
  await refresh();
  if (button.closest("dialog")) button.disabled = false;
}

async function showRun(id) {
  const markup = await act(`run?${new URLSearchParams({ id })}`, "GET");
  if (markup === null) return;
  place(markup, element("#run"));
  element("#run").showModal();
}

// Takes a token, or a whole link with one.
function signIn(text) {
  const inLink = text.match(/#token=(\S+)/)?.[1];
  const token = inLink ?? text.trim();
  candidate = token ? { token, refusal: inLink ? EXPIRED : WRONG } : null;
  if (currentToken()) showSignedIn(true);
  refresh();
}

function signInFromLink() {
  const link = location.hash.startsWith("#token=") ? location.hash : "";
  if (link) history.replaceState(null, "", location.pathname);
  signIn(link);
}

function signOut() {
  candidate = null;
  problems.clear();
  showSignedIn(false);
}

element("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(element("#token").value);
  element("#token").value = "";
});
element("#sign-out").addEventListener("click", () => {
  localStorage.removeItem("token");
  signOut();
});
element("#reload-confirm").addEventListener("click", ({ target }) => {
  post(target, element("#reload-job").textContent, "runs?full_refresh=true");
});
document.addEventListener("click", ({ target, detail }) => {
  const { job, stop, reload, page, close } = target.dataset ?? {};
  const run = target.closest("[data-run]")?.dataset.run;
  // The second click of a double click on Run now would land on Stop.
  if (job && detail < 2) post(target, job, stop ? `runs/${stop}/stop` : "runs");
  if (run && getSelection().isCollapsed) showRun(run);
  if (close !== undefined) target.closest("dialog").close();
  if (reload) {
    element("#reload-job").textContent = reload;
    element("#reload").showModal();
  }
  if (page) {
    filters.page = page;
    refresh().then(() => element("#history")?.scrollIntoView());
  }
});
document.addEventListener("change", ({ target }) => {
  if (!target.dataset.filter) return;
  Object.assign(filters, { [target.dataset.filter]: target.value, page: 0 });
  refresh();
});
document.addEventListener("visibilitychange", refresh);
window.addEventListener("online", refresh);
window.addEventListener("storage", () => (localStorage.getItem("token") ? refresh() : signOut()));
window.addEventListener("hashchange", signInFromLink);
signInFromLink();
