// Templates, their builds, and the builds' logs.

import { get, getAll } from './api.js'
import { badge, empty, h, loading, poll, redraw, show, table } from './dom.js'
import { clock, relative, size, visible } from './format.js'

const LOG_PAGE = 1000

/** @type {(signal: AbortSignal) => HTMLElement} */
export function templatesPage(signal) {
  const list = h('div', { class: 'card' }, loading())
  /** @type {(template: any) => import('./dom.js').Child[]} */
  const row = (template) => [
    h('a', { href: `#/templates/${template.templateID}`, 'data-key': template.templateID }, template.templateID),
    badge(template.buildStatus),
    size(template),
    String(template.buildCount),
    template.public ? 'All tenants' : 'Only you',
    relative(template.updatedAt),
  ]
  const { notice } = poll(signal, 3000, async () => {
    const templates = await getAll('v2/templates', signal)
    redraw(list, templates.map((template) => [template, relative(template.updatedAt)]), () => [
      templates.length > 0 ? table(['Template', 'Latest build', 'Size', 'Builds', 'Used by', 'Updated'], templates.map(row))
        : empty('No templates yet', h('p', {}, 'Build one with ', h('code', {}, 'Template.build()'), ', or save a snapshot.')),
    ])
  })
  return h('section', {},
    h('div', { class: 'title' }, h('div', {}, h('h1', {}, 'Templates'), h('p', { class: 'muted' }, 'What your sandboxes can start from'))),
    notice, list)
}

/** @type {(name: string, build: string, signal: AbortSignal) => HTMLElement} */
function buildLog(name, build, signal) {
  const lines = h('pre', { class: 'terminal', tabindex: 0, 'aria-label': 'Log of the build' })
  const content = h('div', {}, loading())
  const finished = new AbortController()
  let offset = 0
  const { notice } = poll(AbortSignal.any([signal, finished.signal]), 1000, async () => {
    let answer
    do {
      answer = await get(`templates/${name}/builds/${build}/status?logsOffset=${offset}&limit=${LOG_PAGE}`, signal)
      offset += answer.logEntries.length
      for (const { timestamp, level, message } of answer.logEntries) {
        if (level === 'debug') continue
        lines.append(h('span', { class: 'status' }, `${clock(timestamp)}  `), h('span', { class: level === 'error' && 'stderr' }, `${visible(message)}\n`))
      }
      if (answer.logEntries.length > 0) lines.scrollTop = lines.scrollHeight
    } while (answer.logEntries.length === LOG_PAGE)
    if (['ready', 'error'].includes(answer.status)) finished.abort()
    const why = answer.status === 'ready' ? 'It is a saved snapshot, or was built before the server last started.' : 'The build has not begun.'
    redraw(content, offset > 0 || why, () => [offset > 0 ? lines : empty('No log', h('p', {}, why))])
  })
  return h('div', {}, notice, h('div', { class: 'card' }, h('div', { class: 'bar' }, h('h2', {}, `Log of ${build.slice(0, 8)}`)), content))
}

/** @type {(name: string, chosen: string, signal: AbortSignal) => HTMLElement} */
export function templatePage(name, chosen, signal) {
  const list = h('div', { class: 'card' }, loading())
  const log = h('div')
  /** @type {(build: any) => import('./dom.js').Child[]} */
  const row = ({ buildID: id, status, tags, createdAt, ...rest }) => [
    h('a', { class: 'id', href: `#/templates/${name}/${id}`, 'data-key': id, 'aria-current': id === chosen && 'true' }, id.slice(0, 8)),
    badge(status),
    tags.join(', '),
    size(rest),
    relative(createdAt),
  ]
  const { notice } = poll(signal, 3000, async () => {
    const builds = await getAll(`templates/${name}/builds`, signal).catch((error) => {
      redraw(list, null, () => [empty('Its builds cannot be listed')])
      throw error
    })
    chosen ||= builds[0].buildID
    redraw(list, builds, () => [table(['Build', 'Status', 'Tags', 'Size', 'Created'], builds.map(row))])
    if (!log.firstChild) show(log, buildLog(name, chosen, signal))
  })
  return h('section', {},
    h('a', { class: 'back', href: '#/templates' }, 'Templates'),
    h('div', { class: 'title' }, h('h1', {}, name)),
    notice, list, log)
}
