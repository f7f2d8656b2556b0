// Builds elements. A string always becomes a text node, so no guest's text is ever read as markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes A function listens to the event of that name.
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name, value)
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? '' : String(value))
  }
  show(element, ...children)
  return element
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children)
}

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)

/** @type {(parent: Element, ...children: Child[]) => void} */
export function show(parent, ...children) {
  parent.replaceChildren(...children.flatMap((child) => (child ? [child] : [])))
}

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap()

/**
 * Draws `parent` again if `data` has changed. The focus stays on the element with the same `data-key`.
 * @type {(parent: Element, data: unknown, draw: () => Child[]) => void}
 */
export function redraw(parent, data, draw) {
  const version = JSON.stringify(data)
  if (drawn.get(parent) === version) return
  drawn.set(parent, version)
  const key = parent.contains(document.activeElement) && document.activeElement?.getAttribute('data-key')
  show(parent, ...draw())
  const same = key && parent.querySelector(`[data-key="${CSS.escape(key)}"]`)
  if (same instanceof HTMLElement) same.focus({ preventScroll: true })
}

/** @type {(headings: string[], rows: Child[][]) => HTMLElement} */
export const table = (headings, rows) =>
  h('table', {},
    h('thead', {}, h('tr', {}, ...headings.map((heading) => h('th', { scope: 'col' }, heading)))),
    h('tbody', {}, ...rows.map((cells) =>
      h('tr', {}, ...cells.map((cell, index) => h('td', { 'data-heading': headings[index] }, cell))))))

/** @type {(state: string) => HTMLElement} */
export const badge = (state) => h('span', { class: 'badge', 'data-state': state }, state)

/** @type {(title: string, ...details: Child[]) => HTMLElement} */
export const empty = (title, ...details) => h('div', { class: 'empty' }, h('h2', {}, title), ...details)

export const loading = () => h('p', { class: 'loading', role: 'status' }, 'Loading…')

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error))

/** @type {(error: unknown) => HTMLElement} */
export const failure = (error) => h('p', { class: 'failure', role: 'alert' }, messageOf(error))

const TOAST_MILLISECONDS = 8000
export const toasts = h('div', { class: 'toasts', 'aria-live': 'polite' })

/** @type {(kind: 'note' | 'failure', ...children: Child[]) => void} */
export function toast(kind, ...children) {
  const element = toasts.appendChild(h('p', { class: kind }, ...children))
  setTimeout(() => element.remove(), TOAST_MILLISECONDS)
}

/**
 * Runs `work` now, and then again after each pause while the page is visible, until `signal` aborts. The returned
 * element shows its latest failure. `refresh` ends the current pause.
 * @type {(signal: AbortSignal, milliseconds: number, work: () => Promise<void>) => {notice: HTMLElement, refresh: () => void}}
 */
export function poll(signal, milliseconds, work) {
  const notice = h('div')
  let isWanted = true
  let wake = () => {}
  const run = async () => {
    while (!signal.aborted) {
      if (isWanted || !document.hidden) {
        isWanted = false
        const problem = await work().then(() => '', messageOf)
        redraw(notice, problem, () => [problem && failure(problem)])
      }
      await new Promise((resolve) => setTimeout((wake = () => resolve(null)), isWanted ? 0 : milliseconds))
    }
  }
  queueMicrotask(run)
  const refresh = () => {
    isWanted = true
    wake()
  }
  return { notice, refresh }
}
