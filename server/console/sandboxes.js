// The live list of sandboxes.

import { getAll } from './api.js'
import { badge, empty, h, loading, poll, redraw, table } from './dom.js'
import { counted, relative, size, visible } from './format.js'
import { actionButtons, busy } from './sandbox-actions.js'

/** @typedef {import('./api.js').Sandbox} Sandbox */

const ROWS = 50
const MAX_LABELS = 3

/** It outlasts a visit to another page. */
const view = { search: '', state: '', page: 0 }

/** @type {(sandbox: Sandbox) => string[]} */
const labelsOf = ({ metadata }) => Object.entries(metadata).map(([key, value]) => `${key}=${value}`)

/** @type {(sandbox: Sandbox, words: string[]) => boolean} */
function matches(sandbox, words) {
  const text = [sandbox.sandboxID, sandbox.templateID, ...labelsOf(sandbox)].join(' ').toLowerCase()
  return (!view.state || sandbox.state === view.state) && words.every((word) => text.includes(word))
}

/** @type {(labels: string[]) => HTMLElement | null} */
const chips = (labels) => labels.length === 0 ? null : h('span', { class: 'chips' },
  ...labels.slice(0, MAX_LABELS).map((label) => h('span', { class: 'chip' }, visible(label.slice(0, 200)))),
  labels.length > MAX_LABELS && h('span', { class: 'muted' }, `+${labels.length - MAX_LABELS}`))

/** @type {(signal: AbortSignal) => HTMLElement} */
export function sandboxesPage(signal) {
  /** @type {Sandbox[] | null} */
  let all = null
  let isWhole = false
  const summary = h('p', { class: 'muted' })
  const list = h('div', { class: 'card' }, loading())

  /** @type {(sandbox: Sandbox) => import('./dom.js').Child[]} */
  const row = (sandbox) => [
    h('a', { class: 'id', href: `#/sandboxes/${sandbox.sandboxID}`, 'data-key': sandbox.sandboxID }, sandbox.sandboxID),
    badge(sandbox.state),
    sandbox.templateID,
    chips(labelsOf(sandbox)),
    size(sandbox),
    h('time', { title: sandbox.startedAt }, relative(sandbox.startedAt)),
    actionButtons(sandbox, () => {
      draw()
      refresh()
    }),
  ]

  /** @type {(text: string, step: number, isPossible: boolean) => HTMLElement} */
  const turn = (text, step, isPossible) => h('button', {
    'data-key': text,
    'aria-disabled': !isPossible && 'true',
    click: () => isPossible && update({ page: view.page + step }),
  }, text)

  const draw = () => {
    if (!all) return
    const words = view.search.toLowerCase().split(/\s+/)
    const found = all.filter((sandbox) => matches(sandbox, words))
    const first = ROWS * Math.max(0, Math.min(view.page, Math.ceil(found.length / ROWS) - 1))
    if (isWhole) view.page = first / ROWS
    const shown = found.slice(first, first + ROWS)
    const paused = all.filter(({ state }) => state === 'paused').length
    const counts = `${(all.length - paused).toLocaleString()} running, ${paused.toLocaleString()} paused`
    summary.textContent = isWhole ? counts : `${counts} so far…`
    const rows = shown.map(({ sandboxID, state, startedAt }) => [sandboxID, state, relative(startedAt), busy.has(sandboxID)])
    redraw(list, [rows, first, found.length, all.length], () => {
      if (all?.length === 0) {
        return [empty('No sandboxes yet', h('p', {}, 'Start one with ', h('code', {}, 'Sandbox.create()'), ', and it appears here.'))]
      }
      if (found.length === 0) return [empty('No sandbox matches', h('p', {}, 'Search by id, template or metadata.'))]
      return [
        table(['Sandbox', 'State', 'Template', 'Metadata', 'Size', 'Started', 'Actions'], shown.map(row)),
        found.length > ROWS && h('footer', {},
          h('span', { class: 'muted' }, `${first + 1} to ${first + shown.length} of ${counted(found.length, 'sandbox', 'sandboxes')}`),
          h('div', { class: 'actions' }, turn('Previous', -1, first > 0), turn('Next', 1, first + ROWS < found.length))),
      ]
    })
  }

  /** @type {(change: Partial<typeof view>) => void} */
  const update = (change) => {
    Object.assign(view, { page: 0 }, change)
    draw()
  }

  const { notice, refresh } = poll(signal, 2000, async () => {
    const showPart = (/** @type {Sandbox[]} */ part) => {
      all = part
      draw()
    }
    const whole = await getAll('v2/sandboxes', signal, isWhole ? undefined : showPart)
    isWhole = true
    // One that is resumed between two pages can be on both.
    showPart([...new Map(whole.map((sandbox) => [sandbox.sandboxID, sandbox])).values()])
  })

  const states = { '': 'All states', running: 'Running', paused: 'Paused' }
  return h('section', {},
    h('div', { class: 'title' },
      h('div', {}, h('h1', {}, 'Sandboxes'), summary),
      h('div', { class: 'filters', role: 'search' },
        h('input', {
          type: 'search', value: view.search, placeholder: 'Search ids, templates and metadata', 'aria-label': 'Search',
          input: (event) => update({ search: event.target.value }),
        }),
        h('select', { 'aria-label': 'State', change: (event) => update({ state: event.target.value }) },
          ...Object.entries(states).map(([value, text]) => h('option', { value, selected: value === view.state }, text))))),
    notice,
    list)
}
