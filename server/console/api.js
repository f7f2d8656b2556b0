// The server's documented API. The key is kept only in this tab, and is sent in a header, never in a cookie.

/**
 * @typedef {object} Sandbox
 * @property {string} sandboxID
 * @property {string} templateID
 * @property {'running' | 'paused'} state
 * @property {string | null} session
 * @property {Record<string, string>} metadata
 * @property {number} cpuCount
 * @property {number} memoryMB
 * @property {number} diskSizeMB
 * @property {string} startedAt
 * @property {string} endAt
 * @property {{paused_at: string} | null} rollback
 * @property {{name: string, path: string}[]} volumeMounts
 */
/** @typedef {Sandbox & {envdAccessToken: string, domain: string, network: {allowPublicTraffic: boolean}}} Detail */

const KEY = 'thawbox-key'
const PAGE_SIZE = 100

export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message.charAt(0).toUpperCase() + message.slice(1))
    this.status = status
  }
}

export const isSignedIn = () => sessionStorage.getItem(KEY) !== null

/** @type {(key: string) => Promise<void>} */
export async function signIn(key) {
  await send('v2/sandboxes?limit=1', { headers: { 'X-API-Key': key } })
  sessionStorage.setItem(KEY, key)
}

/** @type {(reason?: string) => void} */
export function signOut(reason) {
  sessionStorage.removeItem(KEY)
  dispatchEvent(new CustomEvent('signout', { detail: reason }))
}

/** @type {(path: string, options: RequestInit) => Promise<Response>} */
async function send(path, options) {
  const response = await fetch(`../${path}`, { cache: 'no-store', ...options }).catch((error) => {
    throw options.signal?.aborted ? error : new ApiError(0, 'The server does not answer.')
  })
  if (response.ok) return response
  const answer = await response.json().catch(() => ({}))
  throw new ApiError(response.status, answer.message ?? `The server has answered ${response.status}.`)
}

/** @type {(path: string, options: RequestInit) => Promise<Response>} */
async function sendWithKey(path, options) {
  const headers = { 'X-API-Key': sessionStorage.getItem(KEY) ?? '', 'Content-Type': 'application/json' }
  return send(path, { headers, ...options }).catch((error) => {
    if (error.status === 401 && isSignedIn()) signOut('The key is no longer valid.')
    throw error
  })
}

/** @type {(path: string, signal: AbortSignal) => Promise<any>} */
export const get = async (path, signal) => (await sendWithKey(path, { signal })).json()

/** @type {(method: string, path: string, body?: object) => Promise<any>} */
export async function change(method, path, body) {
  const response = await sendWithKey(path, { method, body: JSON.stringify(body) })
  return response.status === 204 ? null : response.json()
}

/**
 * All pages of a listing. `onPage` gets the items so far, before each further page.
 * @type {(path: string, signal: AbortSignal, onPage?: (items: any[]) => void) => Promise<any[]>}
 */
export async function getAll(path, signal, onPage) {
  const items = []
  const query = new URLSearchParams({ limit: String(PAGE_SIZE) })
  for (;;) {
    const response = await sendWithKey(`${path}?${query}`, { signal })
    items.push(...(await response.json()))
    const token = response.headers.get('X-Next-Token')
    if (!token) return items
    onPage?.(items)
    query.set('nextToken', token)
  }
}

/** @type {(sandbox: Detail, path: string, options?: RequestInit) => Promise<Response>} */
function sendInto({ sandboxID, envdAccessToken }, path, options = {}) {
  const headers = { 'E2b-Sandbox-Id': sandboxID, 'X-Access-Token': envdAccessToken, ...options.headers }
  return send(path, { ...options, headers })
}

/** @type {(sandbox: Detail, path: string, signal: AbortSignal) => Promise<Response>} */
export const openFile = (sandbox, path, signal) => sendInto(sandbox, `files?${new URLSearchParams({ path })}`, { signal })

/**
 * The start of a file, and whether more follows.
 * @type {(sandbox: Detail, path: string, limit: number, signal: AbortSignal) => Promise<[string, boolean]>}
 */
export async function readStart(sandbox, path, limit, signal) {
  const decoder = new TextDecoder()
  let text = ''
  for await (const chunk of chunksOf(await openFile(sandbox, path, signal))) {
    text += decoder.decode(chunk, { stream: true })
    if (text.length > limit) return [text.slice(0, limit), true]
  }
  return [text, false]
}

/** @type {(sandbox: Detail, method: string, message: object, signal?: AbortSignal) => Promise<any>} */
export async function call(sandbox, method, message, signal) {
  const headers = { 'Content-Type': 'application/json' }
  return (await sendInto(sandbox, method, { method: 'POST', headers, body: JSON.stringify(message), signal })).json()
}

/**
 * The events of a new command. In the Connect protocol, each message follows a flag byte and its length in four.
 * @param {Detail} sandbox
 * @param {string} line
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* run(sandbox, line, signal) {
  const message = new Blob([JSON.stringify({ process: { cmd: '/bin/bash', args: ['-l', '-c', line] }, stdin: false })])
  const prefix = new DataView(new ArrayBuffer(5))
  prefix.setUint32(1, message.size)
  const options = { method: 'POST', headers: { 'Content-Type': 'application/connect+json' }, signal }
  const response = await sendInto(sandbox, 'process.Process/Start', { ...options, body: new Blob([prefix, message]) })
  let unread = new Uint8Array()
  for await (const chunk of chunksOf(response)) {
    unread = new Uint8Array(await new Blob([unread, chunk]).arrayBuffer())
    while (unread.length >= 5) {
      const end = 5 + new DataView(unread.buffer, unread.byteOffset).getUint32(1)
      if (unread.length < end) break
      const { event, error } = JSON.parse(new TextDecoder().decode(unread.subarray(5, end)))
      unread = unread.subarray(end)
      if (error) throw new ApiError(0, error.message)
      if (!event) return
      yield event
    }
  }
  throw new ApiError(0, 'The connection ended before the command did.')
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Uint8Array<ArrayBuffer>>}
 */
async function* chunksOf({ body }) {
  const reader = body?.getReader()
  try {
    for (let next = await reader?.read(); next?.value; next = await reader?.read()) yield next.value
  } finally {
    reader?.cancel().catch(() => {})
  }
}
