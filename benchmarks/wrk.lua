-- Arguments: the file of the body, its content type, and the paths to take in turn.
function init(args)
  local file = assert(io.open(args[1], "rb"))
  wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", file:read("*a"), args[2]
  file:close()
  requests, turn = {}, 0
  for index = 3, #args do
    table.insert(requests, wrk.format(nil, args[index]))
  end
end

-- Without this function wrk builds the request once and runs no Lua under load.
if os.getenv("SEVERAL_PATHS") then
  function request()
    turn = turn % #requests + 1
    return requests[turn]
  end
end
